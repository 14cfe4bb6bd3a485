"""Training a copy of the scorer on text that is weighted by the scorer's own likelihood of what follows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from course_lib.core import ranks
from course_lib.core.episodes import Episodes, build_episodes, join_episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.sampler import sample
from course_lib.data.corpus import Corpus, Passages
from course_lib.methods.adapter_policy import tuned_policy
from course_lib.methods.adapters import adapter_dropout, trainable_copy
from course_lib.methods.lhts import maths
from course_lib.methods.lhts.config import LHTSConfig
from course_lib.methods.policy import N_SAMPLES, Sampling, TextPolicy, sample_table
from course_lib.runtime.digests import digest
from course_lib.runtime.learner import Learner, Terms, shuffled_rows
from course_lib.runtime.run import Run
from course_lib.runtime.seeding import seeded
from course_lib.runtime.training import train

Evaluate = Callable[[TextPolicy], dict[str, float]]


@dataclass(frozen=True)
class Parts:
    """The formulas that a learner may replace with their own."""

    suffix_sums: Callable[..., Tensor] = maths.suffix_sums
    importance_weights: Callable[..., Tensor] = maths.importance_weights


def check_lhts(config: LHTSConfig, scorer: LanguageModel, prompts: Sequence[str], corpus: Corpus | None) -> None:
    if any(max(len(prompt), 1) >= config.context for prompt in scorer.encode_prompts(prompts)):
        raise WorkbookError(f"A prompt fills the whole context of {config.context} tokens. Raise context.")
    if config.context > scorer.context:
        raise WorkbookError(f"context is {config.context}, beyond the model's limit of {scorer.context}. Lower it.")
    if config.source in ("corpus", "mix") and corpus is None:
        raise WorkbookError(f"source is {config.source!r}, which needs a corpus. Give one as data.")
    if config.source == "samples" and corpus is not None:
        raise WorkbookError("source is 'samples', which would ignore the data. Set it to 'corpus' or 'mix'.")


class LHTSLearner(Learner[Episodes]):
    config: LHTSConfig
    spread_of = ("weight",)

    def __init__(
        self,
        scorer: LanguageModel,
        config: LHTSConfig,
        prompts: Sequence[str] = ("",),
        corpus: Corpus | None = None,
        seed: int = 0,
        parts: Parts | None = None,
        evaluate: Evaluate | None = None,
    ) -> None:
        check_lhts(config, scorer, prompts, corpus)
        self.prompts = [prompt or [scorer.eos_id] for prompt in scorer.encode_prompts(prompts or [""])]
        with seeded(seed):
            model = trainable_copy(scorer, config.tuning, config.lora)
        super().__init__(model, build_episodes(self.prompts[:1], [[scorer.eos_id]], scorer.eos_id), config, seed)
        self.scorer, self.baselines = scorer, maths.RunningMean(config.context, config.baseline_decay)
        self.passages = None if corpus is None else Passages(corpus, scorer, config.context, seed)
        sampling = Sampling(max_new_tokens=config.context - max(map(len, self.prompts)), seed=seed)
        self.policy = tuned_policy(model, scorer, config.tuning, sampling)
        self.parts, self.evaluator = parts or Parts(), evaluate
        self.supplied = {"loss": self.parts}

    def batches(self, step: int) -> Iterator[Episodes]:
        config = self.config
        episodes = self.scored_texts(step).to(self.model.device)  # the same on every process, and so are the baselines
        log_probs, mask = episodes.by_response(episodes.at_actions(episodes.notes["log_prob"]))
        centred = maths.centred_suffixes(
            log_probs, mask, config.horizon, config.baseline, self.baselines, self.parts.suffix_sums
        )[mask]
        weights = self.parts.importance_weights(centred, config.temperature, config.clip)
        if not weights.square().sum().isfinite():
            raise WorkbookError("The weights overflow. Bring temperature nearer to 1, or set a clip or a horizon.")
        is_clipped = weights < self.parts.importance_weights(centred, config.temperature, None)
        self.step_metrics = {
            "loglik": float(log_probs[mask].mean()),
            "effective_share": maths.effective_share(weights),
            "clipped_share": float(is_clipped.float().mean()),
        }
        yield episodes.with_notes(weight=episodes.at_positions(weights))

    def forward(self, batch: Episodes) -> Terms:
        actions, previous, kl_weight = batch.actions, batch.previous, self.config.kl_weight
        weights, state_rows = (batch.at_actions(batch.notes[name]) for name in ("weight", "state_row"))

        def terms_of(logits: Tensor, rows: slice) -> Terms:
            with torch.no_grad():
                theirs = self.scorer.logits(self._states[state_rows[rows]], previous[rows]) if kl_weight else None
            return maths.lhts_terms(logits, theirs, actions[rows], weights[rows], kl_weight)

        with adapter_dropout(self.model):
            return self.model.losses(self.model.states(batch), previous, terms_of) | {"weight": weights}

    @torch.no_grad()
    def scored_texts(self, step: int) -> Episodes:
        """This step's episodes, with the scorer's `log_prob` of each action.

        Each process scores the rows that it will train on, and keeps the scorer's states of them for the KL term.
        """
        scorer, texts, pieces, done = self.scorer, self._texts(step), [], 0
        dealt = ranks.deal(torch.arange(len(texts)), self.config.microbatch_size)
        self._states = scorer.embeddings.new_zeros(
            sum(texts[rows].n_actions for rows, _ in dealt), scorer.embeddings.shape[1]
        )
        for rows, counts in dealt:
            piece = texts[rows].to(scorer.device)
            places = torch.arange(done, done := done + piece.n_actions, device=scorer.device)
            self._states[places] = states = scorer.states(piece)
            notes = {"log_prob": scorer.log_probs(piece, states), "state_row": places}
            if counts:
                noted = piece.with_notes(**{name: piece.at_positions(note) for name, note in notes.items()})
                pieces.append((rows, noted.to("cpu")))
        every_row, every_piece = zip(*(pair for theirs in ranks.gather(pieces) for pair in theirs), strict=True)
        return join_episodes(every_piece)[torch.cat(every_row).argsort()]

    def _texts(self, step: int) -> Episodes:
        config, size = self.config, self.config.batch_size
        n_sampled, place = divmod(step, config.sample_every) if config.source == "mix" else (0, 1)
        if self.passages is not None and place > 0:
            return self.passages.take((step - 1 - n_sampled) * size, size)
        prompts = [self.prompts[row] for row in shuffled_rows(len(self.prompts), size, step, self.seed)]
        writer = self.scorer if config.sample_from == "scorer" else self.model
        length = self.policy.sampling.max_new_tokens
        at_once = 8 * (config.microbatch_size or size)  # a cache of keys and values is far smaller than activations
        return sample(writer, prompts, max_new_tokens=length, seed=(self.seed, step), batch_size=at_once)

    def evaluate(self) -> dict[str, float]:
        return self.evaluator(self.policy) if self.evaluator else {}

    def samples(self) -> dict[str, list[Any]]:
        return sample_table(self.policy, self.prompts * N_SAMPLES)

    def identity(self) -> dict[str, Any]:
        corpus = self.passages and self.passages.corpus
        return {"data": digest(self.prompts, corpus and corpus.fingerprint), "corpus": corpus and corpus.text_digest}


def fit_lhts(
    scorer: LanguageModel,
    config: LHTSConfig,
    run: Run | None = None,
    *,
    prompts: Sequence[str] = ("",),
    corpus: Corpus | None = None,
    stage: str = "lhts",
    seed: int = 0,
    parts: Parts | None = None,
    evaluate: Evaluate | None = None,
) -> TextPolicy:
    """A policy that prefers the texts which `scorer` finds likely. Samples continue `prompts`."""
    learner = LHTSLearner(scorer, config, prompts, corpus, seed, parts, evaluate)
    train(learner, run, stage)
    learner.requires_grad_(False)
    return learner.policy
