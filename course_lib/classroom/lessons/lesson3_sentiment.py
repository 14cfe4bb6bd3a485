"""Lesson 3: settings, exercises, and views of a steered language model."""

from heapq import nlargest
from itertools import pairwise
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom.checker import Exercise
from course_lib.classroom.parameters import LessonConfig, Profiles
from course_lib.classroom.plots import BLUE, GREY, panels
from course_lib.classroom.text import Html, coloured_tokens, table
from course_lib.core.chat import whole_texts
from course_lib.core.episodes import score_rewards
from course_lib.core.judges import Classifier
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision
from course_lib.core.sampler import kl_divergence
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.evaluation import distinct2
from course_lib.methods.ilql import ILQLConfig
from course_lib.policies.steering import ILQLPolicy, Steering
from course_lib.runtime.config import Count


@dataclass(frozen=True)
class SentimentLesson(LessonConfig):
    model: str = "distilbert/distilgpt2"
    reward_model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    data: str | None = None  # None is the model's own samples
    text_column: str = "text"
    precision: Precision = "auto"
    n_episodes: Count = 4096
    n_samples: Annotated[int, Field(ge=2)] = 384
    n_sweep_samples: Annotated[int, Field(ge=2)] = 128
    ilql: ILQLConfig = ILQLConfig(n_q_heads=1, eval_every=50)
    steering: Steering = Steering(order="top_k_first")
    cloning: CloningConfig = CloningConfig(log_every=4, batch_size=32, microbatch_size=None, sort_batches=1)
    filtered: CloningConfig = CloningConfig(tuning="lora", microbatch_size=None, sort_batches=1)


ON_IMDB = {
    "model": "openai-community/gpt2",
    "reward_model": "lvwerra/distilbert-imdb",
    "data": "stanfordnlp/imdb",
    "n_samples": 1024,
}
PROFILES = Profiles(
    SentimentLesson(),
    smoke={
        "n_episodes": 24,
        "n_samples": 4,
        "n_sweep_samples": 2,
        "max_new_tokens": 4,
        "ilql": {"steps": 6, "batch_size": 8, "log_every": 2},
        "cloning": {"steps": 2, "batch_size": 4},
        "filtered": {"steps": 1, "batch_size": 4},
    },
    full={
        **ON_IMDB,
        "n_episodes": 25_000,
        "n_sweep_samples": 512,
        "ilql": {"heads": "dense", "n_q_heads": 2, "n_layers_unfrozen": None, "cql_scale": 0.1, "td_lambda": 0},
        "memory": False,  # a trunk that is trained can learn to remember
        "tau": 0.7,
        "steps": 2000,
        "batch_size": 128,
        "microbatch_size": 32,
        "lr": 1e-4,
        "weight_decay": 0.1,
        "steering": {"max_new_tokens": 50, "tilt": "linear", "beta": 2.2},  # a threshold suits only one classifier
        "cloning": {"steps": 800, "lr": 1e-4, "n_layers_unfrozen": None},
        "filtered": {"steps": 600, "lr": 3e-4, "lora.top_blocks": None},
    },
    parameters=("model", "reward_model", "data", "encoding"),
)


def _scored_episodes() -> tuple[Float[Tensor, "batch"], Bool[Tensor, "batch time"]]:
    first, positions = torch.randint(0, 3, (3, 1)), torch.arange(6)
    return torch.randn(3), (positions >= first) & (positions < first + torch.randint(1, 5, (3, 1)))


SCORE_REWARDS = Exercise(
    score_rewards,
    _scored_episodes,
    {
        "This pays the score on every action, so a longer text would earn more.": lambda s, mask: s[:, None] * mask,
        "This uses the last column, which for a short episode is padding.": (
            lambda s, mask: F.pad(s[:, None], (mask.shape[1] - 1, 0))
        ),
        "This assumes that the actions start in column 0, but the prompt comes first.": (
            lambda s, mask: s[:, None] * F.one_hot(mask.sum(1) - 1, mask.shape[1])
        ),
    },
    "At the last action the mask is true, and its running sum has reached its total.",
)

KL_DIVERGENCE = Exercise(
    kl_divergence,
    lambda: (torch.randn(3, 4), torch.randn(3, 4)),
    {
        "This is KL(p ‖ q). Average under q, the distribution that is sampled from.": lambda q, p: kl_divergence(p, q),
        "The sign is reversed: a KL divergence is never negative.": lambda q, p: -kl_divergence(q, p),
        "Logits are not yet log-probabilities: normalise both with log_softmax.": (
            lambda q, p: (q.softmax(1) * (q - p)).sum(1)
        ),
        "Sum over the tokens; q already does the averaging.": lambda q, p: kl_divergence(q, p) / q.shape[1],
    },
    "Get log q and log p from log_softmax, and weigh their difference by q.",
    make_extreme_case=lambda: (100 * torch.randn(3, 4), 100 * torch.randn(3, 4)),
)


def _texts() -> tuple[list[str]]:
    words = ["a", "very", "good", "film"]
    return ([" ".join(words[index] for index in torch.randint(4, (length,))) for length in (4, 7, 6)],)


DISTINCT2 = Exercise(
    distinct2,
    _texts,
    {
        "This scores each text alone, so a model that always wrote the same text would look varied. Pool the pairs.": (
            lambda texts: sum(distinct2([text]) for text in texts) / len(texts)
        ),
        "This also pairs the last word of one text with the first of the next.": lambda texts: distinct2(
            [" ".join(texts)]
        ),
        "This counts single words, not pairs.": lambda texts: len(set(words := " ".join(texts).split())) / len(words),
        "This is the number of different pairs. Divide it by the number of all pairs.": (
            lambda texts: len({pair for text in texts for pair in pairwise(text.split())})
        ),
    },
    "itertools.pairwise gives a text's pairs, and a set keeps one of each.",
)


def token_texts(model: LanguageModel, tokens: list[int]) -> list[str]:
    """Return each token's share of the text. A character that spans several tokens stands with the last of them."""
    texts, shown = [], ""
    for end, token in enumerate(tokens, 1):
        so_far = model.tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        so_far = so_far.rstrip("\ufffd") if end < len(tokens) else so_far
        texts.append("∎" if token == model.eos_id else so_far[len(shown) :])
        shown = so_far
    return texts


def token_name(model: LanguageModel, token: int) -> str:
    """Return a label for a token that stands alone."""
    (text,) = token_texts(model, [token])
    return "(part of a character)" if "\ufffd" in text else text.strip() or repr(text)


def advantage_table(policy: ILQLPolicy, classifier: Classifier, prompt: str, **settings: Any) -> Html:
    """Return four samples, with each token coloured by its advantage. Only the settings change them."""
    episodes = policy.sample([prompt] * 4, **settings)
    positive = classifier.probability(whole_texts(policy.model, episodes)).tolist()
    scale = float(policy.heads.value_scale.std) / 3
    rows = []
    for index, response in enumerate(episodes.responses):
        advantages = episodes.notes["advantage"][index, episodes.action_mask[index]].tolist()
        rows.append((positive[index], coloured_tokens(prompt, token_texts(policy.model, response), advantages, scale)))
    return table(["P(positive)", "Sample (blue: advantage above 0, orange: below)"], rows)


def plot_next_token(policy: ILQLPolicy, prompt: str, beta: float, **settings: Any) -> Figure:
    """Return a chart of the likeliest next tokens before and after steering, the most favoured first."""
    before, after = (policy.next_tokens(prompt, beta=strength, **settings) for strength in (0, beta))
    candidates = [token for probs in (before, after) for token in nlargest(20, probs, key=probs.__getitem__)]
    heights = {token: (before.get(token, 0.0), after.get(token, 0.0)) for token in candidates}
    likeliest = sorted(heights, key=lambda token: -max(heights[token]))[:20]
    tokens = sorted(likeliest, key=lambda token: heights[token][0] / (heights[token][1] + 1e-30))
    figure, (ax,) = panels(1, 8.5, 2.7)
    places = torch.arange(len(tokens))
    ax.bar(places - 0.2, [heights[token][0] for token in tokens], 0.4, color=GREY, label="β = 0")
    ax.bar(places + 0.2, [heights[token][1] for token in tokens], 0.4, color=BLUE, label=f"β = {beta:g}")
    names = [token_name(policy.model, token) for token in tokens]
    ax.set_xticks(places, names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    ax.set(xlabel="next token", ylabel="probability")
    ax.legend()
    return figure
