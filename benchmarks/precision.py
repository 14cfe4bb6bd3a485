"""How far log-probabilities at the default precision lie from fp32's, on texts that the precision was not chosen on.

    python benchmarks/precision.py [MODEL ...]

A processor without bf16 emulates it here, which is slow but rounds to the same format.
"""

import sys
from unittest.mock import patch

import torch

from course_lib.core import pretrained
from course_lib.core.sampler import sample
from course_lib.tasks.sentiment import HELD_OUT_OPENERS, repeat_to

MODELS = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    *(f"EleutherAI/pythia-{size}m" for size in (14, 70, 410)),
    "HuggingFaceTB/SmolLM2-135M",
    "google/flan-t5-small",
]

if __name__ == "__main__":
    print("| Model | Trunk | Output matrix | Mean error, in nats |\n|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        with patch.object(pretrained, "has_native_bf16", return_value=True), torch.no_grad():
            model = pretrained.load_language_model(name, seq2seq=True)
            chosen = model.dtype, model.output_dtype
            model.dtype = model.output_dtype = torch.float32
            episodes = sample(model, model.encode_prompts(repeat_to(HELD_OUT_OPENERS, 8)), max_new_tokens=40)
            exact = model.log_probs(episodes := episodes.to(model.device))
            model.dtype, model.output_dtype = chosen
            error = (model.log_probs(episodes) - exact).abs().mean()
        names = ["fp32" if dtype == torch.float32 else "bf16" for dtype in chosen]
        print(f"| {name} | {' | '.join(names)} | {error:.3f} |", flush=True)
