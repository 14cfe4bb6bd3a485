"""ILQL whose heads remember the response so far, which a frozen trunk's last state mostly forgets."""

from typing import Any

from torch import Tensor

from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.fast.caches import FrozenStates
from course_lib.core.models import LanguageModel
from course_lib.methods.ilql import ILQL
from course_lib.policies.steering import ValueHeads
from course_lib.runtime.storage import cache_folder


class _StatesWithMemory(FrozenStates):
    def __init__(self, heads: ValueHeads, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.heads = heads

    def __call__(self, batch: Episodes) -> Tensor:
        return self.heads.with_memory(super().__call__(batch), batch)


class ILQLWithMemory(ILQL):
    """`ILQL` on a frozen trunk, whose heads also read the sum of the hidden states since the response began."""

    def build(self, base: LanguageModel) -> None:
        config = self.config
        if config.n_layers_unfrozen != 0:
            raise WorkbookError(
                "A trunk that is trained can learn to remember. Use ILQL, or set n_layers_unfrozen to 0."
            )
        super().build(base)
        vocab, width = base.embeddings.shape
        self.heads = ValueHeads(vocab, width, config.heads, config.n_q_heads, config.rank, has_memory=True)

    def start(self) -> None:
        self.frozen_states = _StatesWithMemory(self.heads, self.model, self.episodes, cache_folder())
