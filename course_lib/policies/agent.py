"""A language model as an agent: it does not write freely, but chooses among a few named actions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core import ranks
from course_lib.core.episodes import Tokens
from course_lib.core.models import LanguageModel
from course_lib.core.sampler import probabilities
from course_lib.policies.text_policy import DEFAULT, Sampling, TextPolicy, load_saved_model

PROMPTS_AT_ONCE = {"cpu": 32, "cuda": 128, "mps": 32}


def action_scores(model: LanguageModel, prompts: Sequence[Tokens], actions: Sequence[Tokens]) -> Float[Tensor, "n k"]:
    """log p(action | prompt), summed over the action's tokens.

    Each prompt is read once. Then come the actions' beginnings, such as "turn", each once however many share it.
    """
    reader = model.read(prompts)
    scores = torch.zeros(len(prompts), len(actions), device=model.device)
    previous = torch.tensor([prompt[-1] for prompt in prompts], device=model.device)
    beginnings: list[Tokens] = [()]  # the reader has a row for each of these after each prompt
    for depth in range(max(map(len, actions))):
        if depth > 0:
            longer = sorted({tuple(action[:depth]) for action in actions if len(action) > depth})
            rows = torch.arange(len(previous), device=model.device).view(len(prompts), -1)
            reader.keep(rows[:, [beginnings.index(beginning[:-1]) for beginning in longer]].flatten())
            previous = previous.new_tensor([beginning[-1] for beginning in longer]).repeat(len(prompts))
            reader.advance(previous)
            beginnings = list(longer)
        log_probs = model.logits(reader.hidden, previous).log_softmax(1).view(len(prompts), len(beginnings), -1)
        for index, action in enumerate(actions):
            if len(action) > depth:
                scores[:, index] += log_probs[:, beginnings.index(tuple(action[:depth])), action[depth]]
    return scores


class Agent(TextPolicy):
    """`prompt_format` says how its prompts were written, for whoever loads it."""

    kind = "agent"

    def __init__(
        self,
        model: LanguageModel,
        actions: Sequence[str],
        sampling: Sampling | None = None,
        prompt_format: dict[str, Any] | None = None,
    ) -> None:
        self.actions, self.prompt_format, self._tokens = tuple(actions), prompt_format or {}, model.encode(actions)
        super().__init__(model, sampling or Sampling(max_new_tokens=max(map(len, self._tokens)) + 1))

    @torch.no_grad()
    def action_probabilities(
        self, prompts: Sequence[str], *, temperature: float = DEFAULT
    ) -> Float[Tensor, "prompts actions"]:
        """A row for each prompt, in the order of `actions`. At temperature 0 the likeliest action has it all."""
        sampling = self.sampling if temperature is DEFAULT else self.sampling.updated({"temperature": temperature})
        encoded = [prompt or [self.model.eos_id] for prompt in self._encode(prompts)]
        for index, prompt in enumerate(encoded):
            self.model.check_length(len(prompt), max(map(len, self._tokens)), f"Prompt {index}")

        def score(rows: ranks.Indices) -> Float[Tensor, "rows actions"]:
            return action_scores(self.model, [encoded[row] for row in rows], self._tokens)

        by_length = torch.tensor([len(prompt) for prompt in encoded]).argsort(stable=True)  # for little padding
        with self.model.rounded_weights():
            scores = ranks.shared(score, by_length, PROMPTS_AT_ONCE[self.model.device.type])
        scores = scores.view(len(encoded), len(self.actions))
        return probabilities(scores, sampling.temperature)

    @classmethod
    def load(cls, folder: Path, record: dict[str, Any]) -> Self:
        model, sampling = load_saved_model(folder, record), Sampling(**record["sampling"])
        return cls(model, record["actions"], sampling, record["prompt_format"])

    def _record(self) -> dict[str, Any]:
        return super()._record() | {"actions": self.actions, "prompt_format": self.prompt_format}
