"""Behavioral cloning: raise the likelihood of the data's actions. On text, this is ordinary fine-tuning."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.layers import blocks_of
from course_lib.core.models import LanguageModel
from course_lib.methods.learner import TuningConfig
from course_lib.methods.offline_learner import OfflineLearner, steps_for
from course_lib.methods.symptoms import episode_symptoms
from course_lib.policies.adapters import Tuning, adapter_dropout, merged, trainable_copy
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.runtime.config import Count, Positive, Share
from course_lib.runtime.metrics import Record
from course_lib.runtime.trainee import Terms, Update

DEFAULT_SAMPLING = Sampling(max_new_tokens=48)


@dataclass(frozen=True)
class CloningConfig(TuningConfig):
    batch_size: Count = 16
    microbatch_size: Count | None = 8
    sort_batches: Count = 8
    lr: Positive = 1e-4

    tuning: Tuning = "full"
    n_layers_unfrozen: Count | None = None  # of full tuning; None trains everything
    train_embeddings: bool = True  # the input and output matrices, which are nearly half of a small model
    frozen_encoder_share: Share = 0.0  # of an encoder's blocks, from the bottom; these then need no backward pass
    frozen_decoder_share: Share = 0.0  # likewise, of the decoder that goes with it; these then need no update
    encoder_lr: Positive | None = None  # None is `lr`
    short_first: Share = 0.0  # this share of the steps, at the start, sees only the shorter half of the episodes

    def default_steps(self, n_rows: int) -> int:
        return steps_for(n_rows, self.batch_size, epochs=2, fewest=30, most=5000)

    def unused_settings(self) -> dict[str, str]:
        unused = ("n_layers_unfrozen", "train_embeddings") if self.tuning == "lora" else ()
        return super().unused_settings() | dict.fromkeys(unused, "tuning is 'lora'")


def cloning_loss(logits: Float[Tensor, "actions vocab"], actions: Int[Tensor, "actions"]) -> Float[Tensor, "actions"]:
    """Return −log π(action | state). Row i of `logits` is from the state *before* action i."""
    return F.cross_entropy(logits, actions, reduction="none")


@torch.no_grad()
def check_stop_token(model: LanguageModel, episodes: Episodes) -> None:
    """Refuse to teach a chat template's stop token if its output row is untrained and frozen.

    Rows that pretraining never used are near copies of each other, so no hidden state can pick one.
    """
    rows = model.embeddings
    if model.template is None or rows.requires_grad:
        return
    stop = model.template.stop_ids[0]
    distances = torch.cat([(part - rows[stop]).float().norm(dim=1) for part in rows.split(4096)])
    distances[stop] = torch.inf
    twin = int(distances.argmin())
    stopping = episodes.at_positions(episodes.actions == stop).any(1).nonzero()[:, 0]
    if distances[twin] > 0.1 * distances.median() or len(stopping) == 0:
        return
    some = episodes[stopping[:4]]
    is_stop = some.actions == stop
    logits = model.logits(model.states(some)[is_stop], some.previous[is_stop])
    if (logits[:, stop] - logits[:, twin]).mean() < 2:  # a little tuning may have set them far enough apart
        raise WorkbookError(
            f"This model was never trained on {model.tokenizer.decode([stop])}, which ends a turn in its chat "
            "template. With its embeddings frozen, as under LoRA, it would not learn to stop. Set tuning='full' "
            "with every layer trained, or chat_format='plain', or choose an instruction-tuned model."
        )


class Cloning(OfflineLearner):
    """`Cloning(base, episodes, **settings)`. Rewards play no part. A subclass may replace `loss`."""

    name = "cloning"
    defaults = CloningConfig()
    default_sampling = DEFAULT_SAMPLING
    data_type = Episodes
    table_call = "train_bc"
    config: CloningConfig

    loss = staticmethod(cloning_loss)

    def __init__(self, base: LanguageModel, episodes: Episodes, config: Any = None, **options: Any) -> None:
        if config is None and isinstance(base, LanguageModel) and base.bits:
            options.setdefault("tuning", "lora")  # quantised weights cannot be trained
        super().__init__(base, episodes, config, **options)
        self.episodes = episodes
        self.data_symptoms = episode_symptoms(episodes)
        check_stop_token(self.model, episodes)

    def build(self, base: LanguageModel) -> None:
        config = self.config
        self.model = trainable_copy(base, config.tuning, config.lora, config.n_layers_unfrozen)
        if not config.train_embeddings:
            self.model.network.get_input_embeddings().requires_grad_(False)
            self.model.network.get_output_embeddings().requires_grad_(False)
        if not base.is_causal:
            shares = config.frozen_encoder_share, config.frozen_decoder_share
            for stack, share in zip(self.model.stacks, shares, strict=True):
                blocks = blocks_of(stack)
                blocks[: round(share * len(blocks))].requires_grad_(False)

    def step(self, number: int, update: Update) -> None:
        rows = None
        if number <= self.config.short_first * self.config.steps:
            lengths = self.episodes.lengths
            rows = (lengths <= lengths.median()).nonzero()[:, 0]
        update(self.next_batch(self.episodes, number, rows))

    def forward(self, batch: Episodes) -> Terms:
        with adapter_dropout(self.model):
            logits = self.model.logits(self.model.states(batch), batch.previous)
        return {"loss": self.loss(logits, batch.actions)}

    def learning_rates(self) -> dict[nn.Module, float]:
        if self.model.is_causal:
            return super().learning_rates()
        encoder = self.model.stacks[0]
        return {encoder: self.config.encoder_lr or self.config.lr, **super().learning_rates()}

    def result(self) -> TextPolicy:
        """Return the policy with any adapter merged, since other methods add adapters of their own."""
        return TextPolicy(merged(self.model), self.sampling) if self.config.tuning == "lora" else self.policy

    def symptoms(self, log: list[Record]) -> list[str]:
        return self.data_symptoms
