"""The import paths of release 9ff62da, which learners' copies of its notebooks use. Each loads on first use."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Each module of that release which has gone or has lost names, and the modules in which those are looked for.
MOVED: dict[str, tuple[str, ...]] = {
    "classroom.babyai_views": ("classroom.lessons.lesson6_cloning",),
    "classroom.exercises": (),
    "classroom.exercises.babyai": ("classroom.lessons.lesson6_cloning",),
    "classroom.exercises.checker": ("classroom.checker",),
    "classroom.exercises.ilql": ("classroom.lessons.lesson2_ilql",),
    "classroom.exercises.own_data": ("classroom.lessons.lesson8_own_data",),
    "classroom.exercises.ppo": ("classroom.lessons.lesson4_ppo",),
    "classroom.exercises.random_walks": ("classroom.lessons.lesson1_random_walks",),
    "classroom.exercises.sentiment": ("classroom.lessons.lesson3_sentiment",),
    "classroom.exercises.showdown": ("classroom.lessons.lesson9_showdown",),
    "classroom.exercises.summaries": ("classroom.lessons.lesson5_rlhf",),
    "classroom.exercises.temperature": ("classroom.lessons.lesson7_temperature",),
    "classroom.own_data_views": ("classroom.lessons.lesson8_own_data",),
    "classroom.ppo_views": ("classroom.lessons.lesson4_ppo", "classroom.lessons.lesson5_rlhf", "classroom.plots"),
    "classroom.profiles": ("_released.profiles",),
    "classroom.profiles.babyai": ("_released.profiles", "classroom.lessons.lesson6_cloning"),
    "classroom.profiles.common": ("_released.profiles", "classroom.lesson"),
    "classroom.profiles.own_data": ("_released.profiles", "classroom.lessons.lesson8_own_data"),
    "classroom.profiles.sentiment": (
        "_released.profiles",
        "classroom.lessons.lesson3_sentiment",
        "classroom.lessons.lesson4_ppo",
    ),
    "classroom.profiles.showdown": ("_released.profiles", "classroom.lessons.lesson9_showdown"),
    "classroom.profiles.summaries": ("_released.profiles", "classroom.lessons.lesson5_rlhf"),
    "classroom.profiles.temperature": ("_released.profiles", "classroom.lessons.lesson7_temperature"),
    "classroom.profiles.walks": (
        "_released.profiles",
        "classroom.lessons.lesson1_random_walks",
        "classroom.lessons.lesson2_ilql",
    ),
    "classroom.rlhf": ("classroom.lessons.lesson5_rlhf",),
    "classroom.showdown": ("classroom.lessons.lesson9_showdown",),
    "classroom.steering_views": ("classroom.lessons.lesson3_sentiment",),
    "classroom.temperature_views": ("classroom.lessons.lesson7_temperature",),
    "core.classifier": ("core.judges",),
    "core.encoder": ("core.judges",),
    "core.progress": ("core.ranks",),
    "core.shortcuts": ("core.fast.layers", "core.fast.gradients", "core.fast.caches"),
    "data.conversations": ("core.messages",),
    "data.databases": ("data.files",),
    "data.limits": ("data.cells",),
    "data.names": ("data.cells",),
    "data.numbers": ("data.cells",),
    "methods.adapter_policy": ("policies.text_policy",),
    "methods.adapters": ("policies.adapters",),
    "methods.agent": ("policies.agent",),
    "methods.cloning": ("_released.learners",),
    "methods.dpo": ("_released.learners",),
    "methods.grpo": ("_released.learners",),
    "methods.ilql": (),
    "methods.ilql.cache": ("core.fast.caches",),
    "methods.ilql.config": ("policies.steering", "methods.ilql"),
    "methods.ilql.heads": ("policies.steering",),
    "methods.ilql.losses": ("methods.ilql",),
    "methods.ilql.policy": ("policies.steering",),
    "methods.ilql.training": ("methods.ilql", "_released.learners"),
    "methods.judging": ("methods.evaluation",),
    "methods.lhts": (),
    "methods.lhts.config": ("methods.lhts",),
    "methods.lhts.evaluation": ("methods.evaluation",),
    "methods.lhts.maths": ("methods.lhts",),
    "methods.lhts.training": ("methods.lhts", "_released.learners"),
    "methods.loading": ("policies.loading",),
    "methods.policy": ("core.chat", "policies.text_policy"),
    "methods.ppo": (),
    "methods.ppo.config": ("methods.ppo",),
    "methods.ppo.maths": ("methods.ppo",),
    "methods.ppo.rollouts": ("methods.ppo",),
    "methods.ppo.training": ("methods.ppo", "_released.learners"),
    "methods.preferences": (),
    "methods.preferences.function": ("policies.reward_function",),
    "methods.preferences.model": ("policies.reward_function",),
    "methods.preferences.pairs": ("core.episodes",),
    "methods.preferences.training": ("methods.reward_model", "_released.learners"),
    "methods.rewards": ("core.rewards", "core.reward_calls"),
    "methods.text_examples": ("data.examples", "methods.evaluation"),
    "methods.turns": ("core.chat",),
    "recipes.cloning": ("recipes.from_texts",),
    "recipes.common": ("recipes.reports",),
    "recipes.comparisons": ("recipes.from_pairs",),
    "recipes.dpo": ("recipes.from_pairs",),
    "recipes.ilql": ("recipes.from_texts",),
    "recipes.lhts": ("recipes.from_corpus",),
    "recipes.online": ("recipes.from_prompts",),
    "recipes.reward_model": ("recipes.from_pairs", "policies.reward_function"),
    "runtime.agent": ("runtime.launcher",),
    "runtime.engines": (),
    "runtime.engines.fsdp": ("runtime.fsdp",),
    "runtime.engines.replicated": ("runtime.engine",),
    "runtime.engines.zero": ("runtime.zero",),
    "runtime.engines.zero_settings": ("runtime.config",),
    "runtime.learner": ("methods.learner", "runtime.trainee"),
    "runtime.locks": ("runtime.run",),
    "runtime.recomputing": ("core.fast.layers",),
    "runtime.seeding": ("core.seeding",),
    "runtime.tracking": ("runtime.metrics",),
    "runtime.training": ("runtime.stages",),
    "tasks.babyai.dagger": ("tasks.babyai.demonstrations",),
    "tasks.babyai.text": ("tasks.babyai.environment",),
    "tasks.openings": ("classroom.lessons.lesson7_temperature",),
    "tasks.sentiment": (),
    "tasks.sentiment.data": ("tasks.sentiment",),
    "tasks.sentiment.evaluation": ("tasks.sentiment",),
    "tasks.sentiment.openers": ("tasks.sentiment",),
    "tasks.stories": (),
    "tasks.summaries": (),
    "tasks.summaries.data": ("tasks.summaries",),
    "tasks.summaries.generated": ("tasks.summaries",),
    "tasks.summaries.rouge": ("tasks.summaries",),
    "tasks.walks.ilql": ("tasks.walks.offline",),
    "tasks.walks.lhts": ("tasks.walks.tempering",),
    "tasks.walks.ppo": ("tasks.walks.frontier",),
}
RENAMED = {
    "methods.ilql.training.Parts": "ILQLParts",
    "methods.lhts.training.Parts": "LHTSParts",
    "methods.ppo.training.Parts": "PPOParts",
    "runtime.training.train": "train_stage",
    "tasks.stories.Critic": "StoryCritic",
}


class Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("course_lib.") or name.removeprefix("course_lib.") not in MOVED:
            return None
        today = PathFinder.find_spec(name, path)
        if today is None or today.origin is None:  # a folder with nothing left but old bytecode is no module
            return ModuleSpec(name, self, is_package=True)
        today.loader_state, today.loader = today.loader, self
        return today

    def exec_module(self, module: Any) -> None:
        if (own := module.__spec__.loader_state) is not None:
            module.__loader__ = module.__spec__.loader = own
            own.exec_module(module)
        name = module.__name__.removeprefix("course_lib.")
        module.__getattr__ = partial(_old_name, name)
        if any(other.startswith(f"{name}.") for other in MOVED):  # it was a package
            module.__path__ = []


def _old_name(module: str, name: str) -> Any:
    wanted = RENAMED.get(f"{module}.{name}", name)
    for home in () if name.startswith("__") else (module, *MOVED[module]):
        if wanted in (names := vars(import_module(f"course_lib.{home}"))):
            return names[wanted]
    raise AttributeError(f"module 'course_lib.{module}' has no attribute {name!r}")
