"""The peak memory of a LoRA step on a random model of Llama 2 7B's shape, with its frozen weights in bf16 or 4 bits.

    python benchmarks/memory.py FOLDER bf16 [--layers 32] [--tokens 256]

The model is written to FOLDER first, unless it is there: 13.8 GB for 32 layers. It needs Linux.
"""

import argparse
import re
from pathlib import Path

import torch
import transformers

from course_lib.core.episodes import build_episodes
from course_lib.core.pretrained import load_language_model
from course_lib.methods.cloning import Cloning
from course_lib.recipes.calls import BITS


def write_model(folder, layers):
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=50304)  # to fit the tokenizer below
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = (0.01 * torch.randn(4096)).bfloat16()  # the values do not matter, and drawing them all takes minutes
    for weight in network.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.view(-1, len(noise)).copy_(noise)
    network.save_pretrained(folder, max_shard_size="1GB")
    transformers.AutoTokenizer.from_pretrained("EleutherAI/pythia-14m").save_pretrained(folder)


def gigabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("frozen_weights", choices=["bf16", "8bit", "4bit"])
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--tokens", type=int, default=256)
arguments = parser.parse_args()
if not arguments.folder.exists():
    write_model(arguments.folder, arguments.layers)

base = load_language_model(arguments.folder, "fp32", BITS[arguments.frozen_weights])
episodes = build_episodes([[1]], [list(range(3, arguments.tokens + 2))], base.eos_id)
learner = Cloning(base, episodes, tuning="lora", steps=1, batch_size=1, lr=1e-3, gradient_checkpointing=True)
Path("/proc/self/clear_refs").write_text("5")  # the peak from here on, without the pages that loading read once
learner.fit()
print(f"weights {base.network.get_memory_footprint() / 1e9:.1f} GB, peak of the process {gigabytes('VmHWM'):.1f} GB")
