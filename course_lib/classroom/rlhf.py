"""Lesson 5's plumbing: which data, base, reward and judge its parameters ask for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from course_lib.classroom.profiles.summaries import SummariesLesson
from course_lib.core.classifier import Classifier
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import load_language_model, save_language_model
from course_lib.methods.adapter_policy import AdapterPolicy
from course_lib.methods.loading import load_policy
from course_lib.methods.policy import TextPolicy
from course_lib.methods.preferences.model import RewardModel
from course_lib.methods.rewards import Reward
from course_lib.runtime.storage import atomic_folder, read_record, saving
from course_lib.tasks.summaries.data import Rows, Split, fitted_prompts, read_comparisons, read_posts, some_of
from course_lib.tasks.summaries.generated import generated_comparisons, generated_posts, true_scores
from course_lib.tasks.summaries.rouge import RougeJudge


@dataclass(frozen=True)
class SummaryData:
    posts: Rows  # to fine-tune on, and whose prompts PPO answers
    watched: Rows  # held out, and judged every so many steps of PPO
    fresh: Rows  # held out, and judged only at the end
    comparisons: Split
    report: list[tuple[str, str, int, int, int]]  # each table, its source, and its rows: trained on, held out, dropped


def load_data(config: SummariesLesson, tables: dict[str, Any]) -> SummaryData:
    if "data" in tables and "comparisons" not in tables and not (config.reward_model or config.saved_policy):
        raise WorkbookError("The built-in comparisons are not about your posts. Give comparisons, or a reward_model.")
    for folder in _run_folders(config):
        source = (folder / "run.json").exists() and read_record(folder / "run.json")["config"].get("data")
        if source and "data" not in tables:
            raise WorkbookError(f"This policy was trained on {source}. Give data, the posts to judge it on.")
    seed, strip = config.seed, config.strip_prompts
    if "data" in tables:
        posts = read_posts(tables["data"], strip)
    else:
        made = (
            generated_posts(config.n_posts, f"{seed} posts"),
            generated_posts(config.n_watched + config.n_fresh, f"{seed} held out"),
        )
        posts = _split_of(*made)
    if "comparisons" in tables:
        pairs = read_comparisons(tables["comparisons"], strip)
    else:
        counts = {"comparisons": config.n_comparisons, "held-out comparisons": config.n_held_out_comparisons}
        pairs = _split_of(
            *(generated_comparisons(n, f"{seed} {name}", config.label_noise) for name, n in counts.items())
        )

    training = some_of(posts.training, config.n_posts, seed)
    held_out = some_of(posts.held_out, config.n_watched + config.n_fresh, seed)
    n_watched = min(config.n_watched, max(len(held_out) // 3, 1))
    pairs = Split(
        some_of(pairs.training, config.n_comparisons, seed),
        some_of(pairs.held_out, config.n_held_out_comparisons, seed),
        pairs.dropped,
    )
    report = [
        ("posts", config.data or "generated", len(training), len(held_out), posts.dropped),
        ("comparisons", config.comparisons or "generated", len(pairs.training), len(pairs.held_out), pairs.dropped),
    ]
    return SummaryData(training, held_out[:n_watched], held_out[n_watched:], pairs, report)


def _run_folders(config: SummariesLesson) -> list[Path]:
    """Where the run that made the saved policy may be."""
    policy = Path(config.saved_policy or "").expanduser().resolve()
    return [policy, policy.parent] if config.saved_policy else []


def _split_of(training: dict[str, list[str]], held_out: dict[str, list[str]]) -> Split:
    rows, others = (list(zip(*table.values(), strict=True)) for table in (training, held_out))
    unseen = {row[0] for row in others}
    return Split([row for row in rows if row[0] not in unseen], others)


def brought_base(config: SummariesLesson) -> tuple[LanguageModel | None, TextPolicy | None]:
    """The fine-tuned model, if the user has one, and the saved policy, if there is only that to evaluate."""
    saved = load_policy(config.saved_policy) if config.saved_policy else None
    if not isinstance(saved, TextPolicy | None):
        raise WorkbookError(f"{config.saved_policy} holds a reward model, and no policy. Give another saved_policy.")
    if isinstance(saved, AdapterPolicy):
        return saved.base, saved
    if saved is not None and not config.sft_model:
        raise WorkbookError("This saved policy does not hold its reference. Give that as sft_model: its run's sft/.")
    loading = config.loading
    return (load_language_model(config.sft_model, loading.precision, loading.bits) if config.sft_model else None), saved


def store_and_reopen(model: LanguageModel, folder: Path, config: SummariesLesson) -> LanguageModel:
    """The fine-tuned model is the base of all that follows, so it is saved first and quantised, if at all, after."""
    with saving(folder), atomic_folder(folder) as scratch:
        save_language_model(model, scratch)
    return load_language_model(folder, config.loading.precision, config.loading.bits)


def brought_reward(config: SummariesLesson, base: LanguageModel, is_final: bool) -> Reward | None:
    """An adapter's folder or a classifier. For a saved policy, the default is the adapter of its own run.

    `is_final` says that `base` will not be fine-tuned further.
    """
    name = config.reward_model
    if name is None and config.saved_policy:
        name = next((str(path) for run in _run_folders(config) if (path := run / "reward").is_dir()), None)
        if name is None:
            raise WorkbookError(f"There is no reward/ folder beside {config.saved_policy}. Give reward_model.")
    if name is None:
        return None
    if (Path(name).expanduser() / "adapter_config.json").exists():
        if not is_final:
            raise WorkbookError(
                f"The reward adapter in {name} is for another base than the one about to be fine-tuned. "
                "Give its own base as sft_model: the sft/ folder of its run."
            )
        return RewardModel.load(Path(name).expanduser(), base)
    return Classifier(name, config.loading.precision)


def gold_judge(config: SummariesLesson, data: SummaryData, model: LanguageModel) -> tuple[str, Reward]:
    """Its description, and the judge."""
    if config.gold_model:
        return config.gold_model, Classifier(config.gold_model, config.gold_loading.precision, config.gold_loading.bits)
    if config.data is None:
        return "the true score", true_scores
    rows = data.watched + data.fresh
    prompts = model.decode(model.encode_prompts(fitted_prompts(model, rows, config.max_prompt_tokens)))
    return "ROUGE-L against the poster's summary", RougeJudge({p: row[1] for p, row in zip(prompts, rows, strict=True)})
