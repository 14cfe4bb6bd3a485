"""Sampling with ILQL: the language model proposes, and the advantage steers."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from course_lib.core import ranks
from course_lib.core.episodes import Episodes, Tokens, build_episodes
from course_lib.core.models import LanguageModel
from course_lib.core.sampler import Choices, Step, kl_divergence, probabilities, sample, top_choices
from course_lib.methods.ilql.config import Order, Steering
from course_lib.methods.ilql.heads import ValueHeads
from course_lib.methods.policy import DEFAULT, TextPolicy, load_saved_model
from course_lib.runtime.checkpoints import fill_weights, read_weights, save_weights

Advantage = Callable[[Int[Tensor, "rows k"] | None], Float[Tensor, "rows k"]]  # of these tokens; of all, given None


def steer(
    logits: Float[Tensor, "rows vocab"], advantage: Advantage, beta: float, top_k: int | None, order: Order
) -> Choices:
    """Scores of log π + β·advantage, for the top k of those scores or for the language model's own top k."""
    if order == "steer_first" or top_k is None or top_k >= logits.shape[1]:
        return top_choices(logits + beta * advantage(None), top_k)
    likely = top_choices(logits, top_k)
    return Choices(likely.tokens, likely.scores + beta * advantage(likely.tokens))


class ILQLPolicy(TextPolicy):
    kind = "ilql"
    parts = ("heads.safetensors",)
    sampling: Steering

    def __init__(self, model: LanguageModel, heads: ValueHeads, sampling: Steering | None = None) -> None:
        sampling = sampling or Steering()
        if sampling.order == "auto":
            sampling = sampling.updated({"order": "steer_first" if heads.kind == "dense" else "top_k_first"})
        super().__init__(model, sampling)
        self.heads = heads

    def generate(
        self,
        prompts: Sequence[str],
        *,
        max_new_tokens: int = DEFAULT,
        temperature: float = DEFAULT,
        top_k: int | None = DEFAULT,
        seed: int = DEFAULT,
        beta: float = DEFAULT,
    ) -> list[str]:
        """One continuation for each prompt, without the prompt. `beta=0` is the language model alone."""
        return self._generate(
            prompts, max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, seed=seed, beta=beta
        )

    @torch.no_grad()
    def advantage(
        self, hidden: Float[Tensor, "rows width"], tokens: Int[Tensor, "rows k"] | None = None
    ) -> Float[Tensor, "rows k"]:
        """Q̄(s, a) − V(s) of these tokens, or of every token."""
        return self.heads.target_q(hidden, self.model.embeddings, tokens) - self.heads.value(hidden)[:, None]

    @torch.no_grad()
    def value(self, prompt: str) -> float:
        """V of the state in which `prompt` has been written."""
        return float(self.heads.value(self.model.states(self._about_to_continue(prompt))))

    @torch.no_grad()
    def predicted_scores(self, episodes: Episodes) -> Float[Tensor, "batch"]:
        """Q̄ of each episode's last action: the reward that it expects a finished text to get."""

        def predict(rows: ranks.Rows) -> Float[Tensor, "rows"]:
            batch = episodes[rows].to(self.model.device)
            states, actions = self.model.states(batch)[batch.is_last], batch.actions[batch.is_last]
            return self.heads.target_q(states, self.model.embeddings, actions[:, None])[:, 0]

        return ranks.shared(predict, episodes.lengths.argsort(stable=True), 32)

    @torch.no_grad()
    def next_tokens(self, prompt: str, **changes: Any) -> dict[int, float]:
        """The probability of each token that could follow `prompt`."""
        steering = self.sampling.updated(changes)
        start = self._about_to_continue(prompt)
        hidden = self.model.states(start)
        logits = self.model.logits(hidden, start.previous)
        choices = steer(logits, partial(self.advantage, hidden), steering.beta, steering.top_k, steering.order)
        probs = probabilities(choices.scores, steering.temperature)
        return dict(zip(choices.tokens[0].tolist(), probs[0].tolist(), strict=True))

    def continued(self, prompts: Sequence[Tokens], *, label: str | None = None, **changes: Any) -> Episodes:
        """Episodes whose notes hold, for each action, its `advantage`, its `log_prob` under the language model, and
        the `kl` of that step's choice from the choice at β = 0, both at temperature 1. `whole_kl` is from the
        language model's whole softmax, and so includes what top-k costs.
        """
        settings = asdict(self.sampling.updated(changes))
        beta, order = settings.pop("beta"), settings.pop("order")

        def reshape(step: Step, top_k: int | None) -> Choices:
            return steer(step.logits, partial(self.advantage, step.hidden), beta, top_k, order)

        def observe(step: Step, choices: Choices, taken: Int[Tensor, "rows"]) -> dict[str, Tensor]:
            unsteered = step.logits.gather(1, choices.tokens)
            kl, log_total = kl_divergence(choices.scores, unsteered), step.logits.logsumexp(1)
            whole_kl = kl + log_total - unsteered.logsumexp(1)
            if order == "steer_first":  # it may choose tokens that the β = 0 policy never would
                lowest = top_choices(step.logits, settings["top_k"]).scores.amin(1)
                kl = kl.masked_fill(unsteered.amin(1) < lowest, torch.inf)
            return {
                "advantage": self.advantage(step.hidden, taken[:, None])[:, 0],
                "log_prob": step.logits.gather(1, taken[:, None])[:, 0] - log_total,
                "kl": kl,
                "whole_kl": whole_kl,
            }

        return sample(self.model, prompts, **settings, reshape=reshape, observe=observe, label=label)

    @classmethod
    def load(cls, folder: Path, record: dict[str, Any]) -> Self:
        model, shape = load_saved_model(folder, record), record["heads"]
        vocab, width = model.embeddings.shape
        heads = ValueHeads(vocab, width, shape["kind"], shape["n_q_heads"], shape["rank"])
        fill_weights(heads.state_dict(), read_weights(folder / "heads.safetensors"), folder / "heads.safetensors")
        return cls(model, heads.to(model.device), Steering(**record["sampling"]))

    def _about_to_continue(self, prompt: str) -> Episodes:
        eos_id = self.model.eos_id
        return build_episodes(self._encode([prompt]), [[eos_id]], eos_id, self.model.context).to(self.model.device)

    def _save_more(self, folder: Path, final: Path) -> None:
        save_weights(self.heads.state_dict(), folder / "heads.safetensors")

    def _record(self) -> dict[str, Any]:
        heads = {"kind": self.heads.kind, "n_q_heads": len(self.heads.q_heads), "rank": self.heads.rank}
        return super()._record() | {"heads": heads}
