"""Count the operations that a sampled token takes, on a random model with the 24 layers of Qwen2.5-0.5B.

On a GPU, a small model's sampling takes as long as the host needs to launch them.
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import save_random_model, token_rows

from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import load_language_model
from course_lib.core.sampler import sample
from course_lib.policies.adapters import Lora, add_adapter

WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal")


class Operations(TorchDispatchMode):
    """Counts `all` operations, the `kernels` that are not mere views, and the `waits` whose result the host needs."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operation._can_decompose():  # under `inference_mode` it arrives whole, and would count as one
            with self:
                return operation.decompose(*arguments, **options or {})
        name = operation.overloadpacket.__name__
        indices = arguments[1] if name.startswith("index") and isinstance(arguments[1], list | tuple) else []
        by_mask = any(getattr(index, "dtype", None) == torch.bool for index in indices)
        self.counts.update(all=1, kernels=int(not operation.is_view), waits=int(name in WAITS or by_mask))
        return operation(*arguments, **options or {})


def per_token(write: Callable[[int], Any]) -> dict[str, float]:
    """Return the counts for each of 32 more tokens. `write(n)` samples n."""
    with Operations() as short:
        write(16)
    with Operations() as long:
        write(48)
    return {name: (long.counts[name] - short.counts[name]) / 32 for name in ("all", "kernels", "waits")}


def print_table() -> None:
    LanguageModel.stop_ids = [-1]
    prompts = token_rows([8] * 4)
    print("| Sampler | Precision | Operations | Not views | Waits |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(folder, hidden_size=224, intermediate_size=256, vocab_size=10_000)  # widths change no count
        for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
            model = add_adapter(load_language_model(folder, precision), Lora())
            network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
            sides = {
                "Ours, with LoRA": lambda n, model=model: sample(model, prompts, max_new_tokens=n),
                "`generate`, with no adapter": lambda n, network=network: network.generate(
                    torch.tensor(prompts), min_new_tokens=n, max_new_tokens=n, do_sample=True, top_k=0
                ),
            }
            for name, write in sides.items():
                print(f"| {name} | {precision} | {' | '.join(f'{n:.4g}' for n in per_token(write).values())} |")


if __name__ == "__main__":
    print_table()
