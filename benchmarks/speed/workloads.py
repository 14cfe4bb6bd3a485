"""The inputs that both sides of a contest get. Plain lists, so that every environment can make them."""

import random

LORA = {"r": 8, "lora_alpha": 32}  # on every linear layer of the blocks, which is our default
PPO = {"batch": 16, "prompt": 128, "response": 24, "epochs": 4, "lr": 1e-5}


def token_rows(lengths: list[int], seed: int = 0) -> list[list[int]]:
    """All different, so that nothing is gained from shared prompts."""
    generator = random.Random(seed)
    return [generator.choices(range(300, 10_000), k=length) for length in lengths]


def ilql_rows(batch: int, length: int) -> list[list[int]]:
    """From a fifth of `length` to all of it: 60% of the padded batch is filled."""
    return token_rows([round(length * (0.2 + 0.8 * row / (batch - 1))) for row in range(batch)])


def reward(texts: list[str]) -> list[float]:
    """It costs nothing, since a reward model would cost both sides the same."""
    return [text.count("e") / 100 for text in texts]
