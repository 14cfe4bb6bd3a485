"""A small, untrained transformer for a made-up language."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool
from pydantic.dataclasses import dataclass
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from course_lib.core.devices import best_device
from course_lib.core.errors import WorkbookError
from course_lib.core.fast.patches import speed_up
from course_lib.core.models import LanguageModel
from course_lib.core.seeding import seeded
from course_lib.runtime.config import Config, Count

# A method's defaults suit a pretrained model. One of these has nothing worth freezing, and fits a batch in one pass.
DENSE_ILQL: dict[str, Any] = {"heads": "dense", "n_layers_unfrozen": None, "td_lambda": 0}
WHOLE_BATCHES: dict[str, Any] = {"microbatch_size": None, "sort_batches": 1}


@dataclass(frozen=True)
class TransformerConfig(Config):
    """The shape of a small transformer."""

    n_layers: Count = 1
    width: Count = 64
    n_heads: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.n_heads:
            raise WorkbookError(f"width ({self.width}) must be a multiple of n_heads ({self.n_heads}).")


def small_transformer(
    words: Sequence[str],
    context: int,
    config: TransformerConfig,
    seed: int = 0,
    allowed: Bool[Tensor, "vocab vocab"] | None = None,
) -> LanguageModel:
    """Return a GPT-2 with a token for each of `words`. The first is EOS, but is written out like any other."""
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    shape = GPT2Config(
        vocab_size=len(words),
        n_positions=context,
        n_embd=config.width,
        n_layer=config.n_layers,
        n_head=config.n_heads,
        activation_function="gelu",
        bos_token_id=0,
        eos_token_id=0,
        tie_word_embeddings=False,
    )
    with seeded(seed):
        network = GPT2LMHeadModel(shape)
        # GPT-2's tiny initial embeddings are soon drowned by attention's output, and the network then learns each
        # text's luck by heart. Large ones make it look first at the latest word and its position.
        for embedding in (network.transformer.wte, network.transformer.wpe):
            torch.nn.init.normal_(embedding.weight)
    speed_up(network)
    return LanguageModel(network, PreTrainedTokenizerFast(tokenizer_object=tokenizer), allowed).to(best_device())
