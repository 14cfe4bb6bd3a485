"""ILQL's policy: value heads on a language model's states, whose advantages shift its logits."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from course_lib.core import ranks
from course_lib.core.chat import prompt_tokens
from course_lib.core.devices import autocast
from course_lib.core.episodes import Episodes, Tokens, build_episodes, rows_per_pass
from course_lib.core.errors import WorkbookError
from course_lib.core.fast.gradients import taken_and_total
from course_lib.core.fast.products import linear
from course_lib.core.fast.repeats import computed_once
from course_lib.core.heads import Standardise
from course_lib.core.models import LanguageModel
from course_lib.core.sampler import Choices, Step, kl_divergence, probabilities, sample, top_choices
from course_lib.policies.text_policy import DEFAULT, Sampling, TextPolicy, load_saved_model
from course_lib.runtime.checkpoints import fill_weights, read_weights, save_weights
from course_lib.runtime.config import Positive, Share

Order = Literal["auto", "steer_first", "top_k_first"]
HeadKind = Literal["dense", "factored"]
MEMORY_SCALE = 0.2  # so that the sum of a sentence's states is about as large as one


@dataclass(frozen=True)
class Steering(Sampling):
    """How an ILQL policy samples: the model's logits, tilted by β times the advantage."""

    beta: Annotated[float, Field(ge=-1e6, le=1e6)] = 1.0  # below 0, it steers toward low reward
    order: Order = "auto"  # "auto" is steer_first for dense heads, and top_k_first for factored ones
    min_p: Share = 0.0  # rules out tokens with less than this share of the top token's probability
    tilt: Literal["linear", "saturating"] = "linear"  # what β multiplies: see `tilt_of`
    threshold: Annotated[float, Field(ge=-1e6, le=1e6)] = 0.0  # the Q at which a saturating tilt is log(1/2)
    softness: Positive = 1.0  # how gradually it saturates, in units of Q

    def unused_settings(self) -> dict[str, str]:
        unused = ("threshold", "softness") if self.tilt == "linear" else ()
        return super().unused_settings() | dict.fromkeys(unused, "tilt is 'linear'")


class DenseQ(nn.Module):
    """A row of weights for every token, as in the paper. It learns only tokens seen often."""

    dtype = torch.float32  # of the product that gives every token's Q

    def __init__(self, vocab: int, width: int, inputs: int) -> None:
        super().__init__()
        self.inner = nn.Linear(inputs, 2 * width)
        self.outer = nn.Linear(2 * width, vocab)
        nn.init.zeros_(self.outer.weight)  # so that a token which the data never shows has no random advantage
        nn.init.zeros_(self.outer.bias)

    def forward(self, state: Float[Tensor, "n width"], tokens: Int[Tensor, "n k"] | None) -> Float[Tensor, "n k"]:
        features = self.inner(state).relu()
        if tokens is None:
            with autocast(state.device, self.dtype):
                return linear(features, self.outer.weight, self.outer.bias).float()
        rows = F.embedding(tokens, self.outer.weight)
        return (rows @ features[:, :, None])[..., 0] + self.outer.bias[tokens]


class FactoredQ(nn.Module):
    """Q(s, a) = b(s) + f(s)·g(embedding(a)). What it learns of "great" carries over to "superb"."""

    def __init__(self, width: int, rank: int, inputs: int) -> None:
        super().__init__()
        self.b_and_f = perceptron(inputs, 2 * rank, 1 + rank)
        self.g = nn.Linear(width, rank)

    def forward(self, state: Float[Tensor, "n width"], embeddings: Float[Tensor, "*n k width"]) -> Float[Tensor, "n k"]:
        b_and_f = self.b_and_f(state)
        b, f = b_and_f[:, :1], b_and_f[:, 1:]
        g = self.g(embeddings) / f.shape[1] ** 0.5
        return b + (f @ g.T if g.ndim == 2 else (g @ f[:, :, None])[..., 0])


class ValueHeads(nn.Module):
    """V, one or two Q heads, and a slowly moving target network for each Q head.

    Heads that have a memory take what `with_memory` returns, in place of hidden states.
    """

    def __init__(
        self, vocab: int, width: int, kind: HeadKind, n_q_heads: int, rank: int, has_memory: bool = False
    ) -> None:
        super().__init__()
        self.kind = kind
        self.rank = rank
        self.has_memory = has_memory
        inputs = 2 * width if has_memory else width
        # Inputs and values are standardised, so that one learning rate suits all models and rewards:
        # a few features of a pretrained model are a hundred times larger than the rest.
        self.state_scale = Standardise(width)
        self.embedding_scale = Standardise(width)
        self.value_scale = Standardise(1)
        self.v_head = perceptron(inputs, 2 * (width if kind == "dense" else rank), 1)
        self.q_heads = nn.ModuleList(
            DenseQ(vocab, width, inputs) if kind == "dense" else FactoredQ(width, rank, inputs)
            for _ in range(n_q_heads)
        )
        self.target_heads = copy.deepcopy(self.q_heads).requires_grad_(False)

    @property
    def large_heads(self) -> list[nn.Module]:
        """Return the heads that are sharded one by one, as a transformer's blocks are."""
        return [*self.q_heads, *self.target_heads]

    @property
    def token_encoders(self) -> list[nn.Module]:
        """What the target networks apply to the embeddings. With no top-k, that is to all of them, at every step."""
        return [self.embedding_scale, *(head.g for head in self.target_heads if isinstance(head, FactoredQ))]

    def value(self, hidden: Float[Tensor, "n width"]) -> Float[Tensor, "n"]:
        return self.value_scale.undo(self.v_head(self.state_scale(hidden).flatten(1)))[:, 0]

    def with_memory(self, hidden: Float[Tensor, "actions width"], episodes: Episodes) -> Tensor:
        """Return what the heads read: each state, and beside it the sum of the states since the response began."""
        if not self.has_memory:
            return hidden
        centred = episodes.at_positions(hidden - self.state_scale.mean)
        return self.beside(hidden, episodes.at_actions(centred.cumsum(1)))

    def beside(self, hidden: Float[Tensor, "n width"], sums: Float[Tensor, "n width"]) -> Float[Tensor, "n 2 width"]:
        """Return each state beside a sum of centred states, which is shifted and scaled to be like one."""
        return torch.stack([hidden, self.state_scale.mean + MEMORY_SCALE * sums], dim=1)

    def q(
        self,
        hidden: Float[Tensor, "n width"],
        embeddings: Float[Tensor, "vocab width"],
        tokens: Int[Tensor, "n k"] | None = None,
    ) -> Float[Tensor, "heads n k"]:
        """Return each Q head's value of these tokens, or of every token."""
        return self._apply_each(self.q_heads, hidden, embeddings, tokens)

    def q_and_soft_maximum(
        self,
        hidden: Float[Tensor, "n width"],
        embeddings: Float[Tensor, "vocab width"],
        actions: Int[Tensor, "n"],
        mask_illegal: Callable[[Tensor], Tensor],
    ) -> tuple[Float[Tensor, "heads n"], Float[Tensor, "heads n"]]:
        """Return each Q head's value of the action, and log Σ exp Q over every legal token."""
        state, units = self.state_scale(hidden).flatten(1), self.value_scale
        every = self.embedding_scale(embeddings.detach()) if self.kind == "factored" else None
        both = [taken_and_total(mask_illegal(head(state, every)), actions, units.std) for head in self.q_heads]
        q, soft_maximum = (units.mean + torch.stack(column) for column in zip(*both, strict=True))
        return q, soft_maximum

    @torch.no_grad()
    def target_q(
        self,
        hidden: Float[Tensor, "n width"],
        embeddings: Float[Tensor, "vocab width"],
        tokens: Int[Tensor, "n k"] | None = None,
    ) -> Float[Tensor, "n k"]:
        """Return Q̄, the minimum of the target heads, which curbs overestimation."""
        return self._apply_each(self.target_heads, hidden, embeddings, tokens).amin(0)

    @torch.no_grad()
    def move_targets(self, alpha: float) -> None:
        for target, weight in zip(self.target_heads.parameters(), self.q_heads.parameters(), strict=True):
            ranks.own_slice(target).lerp_(ranks.own_slice(weight), alpha)

    @torch.no_grad()
    def calibrate(
        self, hidden: Float[Tensor, "n width"], embeddings: Float[Tensor, "vocab width"], returns: Float[Tensor, "m"]
    ) -> None:
        self.state_scale.calibrate(hidden)
        self.embedding_scale.calibrate(embeddings)
        self.value_scale.calibrate(returns[:, None])

    def _apply_each(self, heads: nn.ModuleList, hidden: Tensor, embeddings: Tensor, tokens: Tensor | None) -> Tensor:
        state, actions = self.state_scale(hidden).flatten(1), tokens
        if self.kind == "factored":
            actions = self.embedding_scale(embeddings.detach() if tokens is None else embeddings.detach()[tokens])
        return self.value_scale.undo(torch.stack([head(state, actions) for head in heads]))


def perceptron(inputs: int, inner: int, outputs: int) -> nn.Sequential:
    """Return a two-layer MLP whose output starts at zero."""
    last = nn.Linear(inner, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, inner), nn.ReLU(), last)


Advantage = Callable[[Int[Tensor, "rows k"] | None], Float[Tensor, "rows k"]]  # of these tokens; of all, given None


def tilt_of(q: Float[Tensor, "rows k"], v: Float[Tensor, "rows"], steering: Steering) -> Float[Tensor, "rows k"]:
    """Return what β multiplies: the advantage, or the log-probability of success, in units of Q."""
    if steering.tilt == "saturating":
        return steering.softness * F.logsigmoid((q - steering.threshold) / steering.softness)
    return q - v[:, None]


def steer(
    logits: Float[Tensor, "rows vocab"], advantage: Advantage, beta: float, top_k: int | None, order: Order
) -> Choices:
    """Return the steered logits, log π + β·advantage. `order` says when top-k applies."""
    if order == "steer_first" or top_k is None or top_k >= logits.shape[1]:
        return top_choices(logits + beta * advantage(None), top_k)
    likely = top_choices(logits, top_k)
    return Choices(likely.tokens, likely.scores + beta * advantage(likely.tokens))


def supported(logits: Float[Tensor, "rows vocab"], min_p: float) -> Float[Tensor, "rows vocab"]:
    """Return the logits with unlikely tokens masked: their Q is untrained (arXiv 1910.01708)."""
    if min_p == 0:
        return logits
    return logits.masked_fill(logits < logits.amax(1, keepdim=True) + math.log(min_p), -torch.inf)


class ILQLPolicy(TextPolicy):
    kind = "ilql"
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
        seed: int | None = None,
        beta: float = DEFAULT,
    ) -> list[str]:
        """Return a continuation of each prompt. `beta=0` is the language model alone."""
        settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "beta": beta}
        return self._generate(prompts, seed, **settings)

    @torch.no_grad()
    def advantage(
        self, hidden: Float[Tensor, "rows width"], tokens: Int[Tensor, "rows k"] | None = None
    ) -> Float[Tensor, "rows k"]:
        """Return Q̄(s, a) − V(s) of these tokens, or of every token."""
        return self.heads.target_q(hidden, self.model.embeddings, tokens) - self.heads.value(hidden)[:, None]

    @torch.no_grad()
    def steered(self, logits: Float[Tensor, "rows vocab"], hidden: Tensor, steering: Steering) -> Choices:
        """Return the tokens that may come next, and their logits after steering."""

        def tilt(tokens: Int[Tensor, "rows k"] | None) -> Float[Tensor, "rows k"]:
            q = self.heads.target_q(hidden, self.model.embeddings, tokens)
            return tilt_of(q, self.heads.value(hidden), steering)

        logits = supported(logits, steering.min_p)
        if steering.beta == 0:  # the heads have no say, so they are not asked
            return top_choices(logits, steering.top_k)
        return steer(logits, tilt, steering.beta, steering.top_k, steering.order)

    @torch.no_grad()
    def value(self, prompt: str) -> float:
        """Return V of the state after `prompt`."""
        start = self._about_to_continue(prompt)
        return float(self.heads.value(self.heads.with_memory(self.model.states(start), start)))

    @torch.no_grad()
    def predicted_scores(self, episodes: Episodes) -> Float[Tensor, "batch"]:
        """Return Q̄ of each episode's last action, which predicts the finished text's reward."""

        def predict(rows: ranks.Indices) -> Float[Tensor, "rows"]:
            batch = episodes[rows].to(self.model.device)
            states = self.heads.with_memory(self.model.states(batch), batch)[batch.is_last]
            actions = batch.actions[batch.is_last]
            return self.heads.target_q(states, self.model.embeddings, actions[:, None])[:, 0]

        return ranks.shared(predict, episodes.lengths.argsort(stable=True), rows_per_pass(episodes, 32))

    @torch.no_grad()
    def next_tokens(self, prompt: str, **changes: Any) -> dict[int, float]:
        """Return the probability of each token that could follow `prompt`."""
        steering = self.sampling.updated(changes)
        start = self._about_to_continue(prompt)
        hidden = self.model.states(start)
        choices = self.steered(
            self.model.logits(hidden, start.previous), self.heads.with_memory(hidden, start), steering
        )
        probs = probabilities(choices.scores, steering.temperature)
        return dict(zip(choices.tokens[0].tolist(), probs[0].tolist(), strict=True))

    def continued(self, prompts: Sequence[Tokens], *, label: str | None = None, **changes: Any) -> Episodes:
        """Return steered episodes, with four notes on each action.

        `advantage` is Q̄ − V, and `log_prob` is the language model's. `kl` is from the policy with β = 0,
        both at temperature 1. `whole_kl` is from the model's whole softmax, so it includes the cost of top-k.
        """
        steering = self.sampling.updated(changes)
        settings = {field.name: getattr(steering, field.name) for field in fields(Sampling)}
        state = sums = torch.empty(0)  # what the heads read at this step, and each row's memory

        def reshape(step: Step, _: int | None) -> Choices:
            nonlocal state, sums
            state = step.hidden
            if self.heads.has_memory:
                sums = sums if step.position else torch.zeros_like(state)
                sums[step.rows] += state - self.heads.state_scale.mean
                state = self.heads.beside(state, sums[step.rows])
            return self.steered(step.logits, state, steering)

        def observe(step: Step, choices: Choices, taken: Int[Tensor, "rows"]) -> dict[str, Tensor]:
            log_probs = step.logits.log_softmax(1)
            is_whole = choices.tokens.shape == log_probs.shape
            unsteered = log_probs if is_whole else log_probs.gather(1, choices.tokens)
            kl = kl_divergence(choices.scores, unsteered)
            whole_kl = kl if is_whole else kl - unsteered.logsumexp(1)
            if steering.min_p:
                kl = kl_divergence(choices.scores, supported(unsteered, steering.min_p))
            if steering.order == "steer_first":  # it may choose tokens that the β = 0 policy never would
                lowest = top_choices(log_probs, steering.top_k).scores.amin(1)
                kl = kl.masked_fill(unsteered.amin(1) < lowest, torch.inf)
            return {
                "advantage": self.advantage(state, taken[:, None])[:, 0],
                "log_prob": log_probs.gather(1, taken[:, None])[:, 0],
                "kl": kl,
                "whole_kl": whole_kl,
            }

        with computed_once([] if self.model.is_sharded else self.heads.token_encoders):
            return sample(self.model, prompts, **settings, reshape=reshape, observe=observe, label=label)

    def export(self, folder: str | Path) -> None:
        raise WorkbookError(
            "An ILQL policy cannot be merged into a plain model: value heads steer each token, and transformers has no "
            "place for them. Keep it with save(), or clone its samples with train_bc and export that."
        )

    @classmethod
    def load(cls, folder: Path, record: dict[str, Any]) -> Self:
        model = load_saved_model(folder, record)
        vocab, width = model.embeddings.shape
        heads = ValueHeads(vocab, width, **record["heads"])
        fill_weights(heads.state_dict(), read_weights(folder / "heads.safetensors"), folder / "heads.safetensors")
        return cls(model, heads.to(model.device), Steering(**record["sampling"]))

    def _about_to_continue(self, prompt: str) -> Episodes:
        model, eos_id = self.model, self.model.eos_id
        return build_episodes(prompt_tokens(model, [prompt]), [[eos_id]], eos_id, model.context).to(model.device)

    def write_files(self, scratch: Path, destination: Path) -> None:
        super().write_files(scratch, destination)
        save_weights(self.heads.state_dict(), scratch / "heads.safetensors")

    def record(self) -> dict[str, Any]:
        heads = {"kind": self.heads.kind, "n_q_heads": len(self.heads.q_heads), "rank": self.heads.rank}
        return super().record() | {"heads": heads | {"has_memory": self.heads.has_memory}}
