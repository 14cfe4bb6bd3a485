"""Lesson 9."""

from dataclasses import dataclass
from typing import Annotated, Any

from course_lib.classroom.profiles.common import LessonConfig
from course_lib.classroom.profiles.sentiment import PPO, SENTIMENT, SentimentLesson
from course_lib.core.errors import WorkbookError
from course_lib.core.pretrained import Precision
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.dpo import DPOConfig
from course_lib.methods.grpo import GRPOConfig
from course_lib.methods.ilql.config import ILQLConfig, Steering
from course_lib.methods.ppo.config import PPOConfig
from course_lib.runtime.config import Config, Count, OpenShare, Positive, Range
from course_lib.tasks.walks.language import TransformerConfig

QUIET: dict[str, Any] = {"log_every": 50, "eval_every": 1000, "checkpoint_every": 1000}
ONLINE: dict[str, Any] = QUIET | {"steps": 18, "batch_size": 304, "minibatch_size": 152, "epochs": 2, "tuning": "full"}


@dataclass(frozen=True)
class WalksShowdown(Config):
    """Each method's `kl_coef` is set from the frontier."""

    n_seeds: Count = 5
    n_walks: Annotated[int, Range(2)] = 4000  # to clone, to filter, and for ILQL
    n_pairs: Count = 8000
    targets: tuple[OpenShare, ...] = (0.5, 0.75, 0.9)  # shares of the range, for PPO, DPO and GRPO to aim at
    kept_shares: tuple[OpenShare, ...] = (0.25, 0.05)
    betas: tuple[Positive, ...] = (0.25, 0.5, 1, 2, 5)
    cloning: CloningConfig = CloningConfig(steps=150, batch_size=128, lr=3e-3, **QUIET)
    ilql: ILQLConfig = ILQLConfig(
        steps=500, batch_size=64, lr=2e-3, weight_decay=0.3, tau=0.7, alpha=0.5, cql_scale=0, **QUIET
    )
    ppo: PPOConfig = PPOConfig(lr=3e-3, head_lr=3e-2, response_length=(9, 9), **ONLINE)
    dpo: DPOConfig = DPOConfig(steps=300, batch_size=128, lr=3e-3, tuning="full", **QUIET)
    grpo: GRPOConfig = GRPOConfig(lr=3e-3, group_size=8, max_new_tokens=9, scale_rewards="none", **ONLINE)
    transformer: TransformerConfig = TransformerConfig()


@dataclass(frozen=True)
class ShowdownLesson(LessonConfig):
    model: str = SentimentLesson.model
    reward_model: str = SentimentLesson.reward_model
    precision: Precision = "auto"
    reuse: bool = True  # the finished runs of lessons 3 and 4, if they have these settings
    n_texts: Annotated[int, Range(2)] = 1024  # to clone, to filter, and in pairs for DPO
    n_samples: Annotated[int, Range(8)] = 192  # behind each point
    kept_share: OpenShare = 0.2
    n_episodes: Count = SentimentLesson.n_episodes  # for ILQL
    cloning: CloningConfig = CloningConfig(steps=16, lr=1e-3, tuning="lora", schedule="linear", log_every=4)
    dpo: DPOConfig = DPOConfig(steps=32, batch_size=16, lr=1e-3, kl_coef=0.5, schedule="linear", log_every=2)
    grpo: GRPOConfig = GRPOConfig(steps=16, minibatch_size=32, lr=1e-3, schedule="linear")
    ilql: ILQLConfig = SentimentLesson.ilql
    steering: Steering = SentimentLesson.steering
    ppo: PPOConfig = PPO["laptop"].ppo
    walks: WalksShowdown = WalksShowdown()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ilql.n_layers_unfrozen != 0:
            raise WorkbookError("ILQL's KL is taken from its own trunk, so here ilql.n_layers_unfrozen must be 0.")


def _like_lessons_3_and_4(profile: str) -> ShowdownLesson:
    third = SENTIMENT[profile]
    return ShowdownLesson(
        model=third.model,
        reward_model=third.reward_model,
        n_episodes=third.n_episodes,
        ilql=third.ilql if third.ilql.n_layers_unfrozen == 0 else SentimentLesson.ilql,
        steering=third.steering,
        ppo=PPO[profile].ppo,
    )


SHOWDOWN = {
    "smoke": _like_lessons_3_and_4("smoke").updated(
        {
            "n_texts": 8,
            "n_samples": 8,
            "cloning": {"steps": 1, "batch_size": 2},
            "dpo": {"steps": 1, "batch_size": 2},
            "grpo": {"steps": 1, "batch_size": 4, "group_size": 2, "minibatch_size": 4, "max_new_tokens": 5},
            "walks": {"n_seeds": 1, "n_walks": 76, "n_pairs": 38, "targets": (0.75,), "kept_shares": (0.5,)},
            **{f"walks.{method}.steps": 2 for method in ("cloning", "ilql", "ppo", "dpo", "grpo")},
        }
    ),
    "laptop": ShowdownLesson(),
    "full": _like_lessons_3_and_4("full").updated(
        {
            "n_texts": 25_000,
            "n_samples": 1024,
            "cloning": {"steps": 400, "lr": 3e-4},
            "dpo": {"steps": 400, "batch_size": 32, "lr": 3e-4},
            "grpo": {"steps": 200, "batch_size": 256, "minibatch_size": 64, "lr": 1e-4, "max_new_tokens": 50},
        }
    ),
}
