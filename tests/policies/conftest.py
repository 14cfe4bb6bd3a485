import pytest
import torch

from course_lib.policies.adapters import Lora, adapter_weights, add_adapter
from course_lib.policies.text_policy import Sampling, TextPolicy


@pytest.fixture
def lora_policy():
    """Return a function that makes a greedy policy: a base with a random adapter."""

    def make(base, seed=0):
        torch.manual_seed(seed)
        model = add_adapter(base, Lora(rank=2))
        for weight in adapter_weights(model).values():
            torch.nn.init.normal_(weight, std=0.1)
        return TextPolicy(model.requires_grad_(False), Sampling(8, temperature=0))

    return make
