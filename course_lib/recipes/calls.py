"""The path that every `train_*` call takes: read the rows, open a run, load the model, and save the result."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Annotated, Any, Generic, Literal, TypeVar

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from course_lib.core import ranks, torchrun
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision, restore_precision
from course_lib.core.reward_calls import check_arguments
from course_lib.core.rewards import Reward, combined
from course_lib.data.cells import has_all
from course_lib.data.columns import Columns
from course_lib.data.tables import fingerprint, has_text_files, with_encoding
from course_lib.data.texts import Texts, read_texts
from course_lib.methods.learner import Learner
from course_lib.policies.loading import name_of_model, starting_model
from course_lib.policies.text_policy import TextPolicy
from course_lib.recipes.held_out import HeldOut, held_out_metrics, print_held_out
from course_lib.recipes.reports import Report, describe_dropped, print_report
from course_lib.recipes.splits import unseen_rows
from course_lib.runtime.config import Config, Whole
from course_lib.runtime.digests import describe_function, digest
from course_lib.runtime.resuming import Settings
from course_lib.runtime.run import Run, StageFolder
from course_lib.runtime.storage import is_intact, read_record

R = TypeVar("R", bound="Recipe")
P = TypeVar("P", bound=TextPolicy)
Folder = str | os.PathLike[str]
BITS = {None: None, "bf16": 16, "8bit": 8, "4bit": 4}


@dataclass(frozen=True)
class Recipe(Config):
    seed: Whole = 0
    precision: Precision = "auto"
    frozen_weights: Literal["bf16", "8bit", "4bit"] | None = None  # None is fp32, or as a starting policy has them
    chat_format: Literal["template", "plain"] | None = None  # None is the model's own template, if it has one
    as_chat: bool | None = None  # whether a prompt that is a string is a user's turn; None decides by the columns

    def defaults_for(self, n_rows: int) -> dict[str, Any]:
        """Return the defaults that follow the size of the data, or another setting."""
        return {name: self.seed for name in self.flat() if name.endswith(".seed")}


@dataclass(frozen=True)
class TextRecipe(Recipe):
    max_tokens: Annotated[int, Field(ge=2)] | None = None  # a longer row is cut; None cuts nothing


class Call(Generic[R]):
    """One call's arguments. Inside `opened`, `recipe` is final and `run` exists."""

    run: Run

    def __init__(
        self,
        name: str,
        defaults: R,
        settings: Settings,
        model: Any,
        tables: tuple[Any, Any],
        encoding: str | None,
        output_dir: Folder | None,
        num_processes: int,
        resume: bool | None,
    ) -> None:
        self.name = name
        self.model = model
        self.encoding = encoding
        self.defaults = defaults
        self.given = defaults.resolved(settings)
        self.recipe = defaults.updated(self.given)
        self.run_options: dict[str, Any] = {"output_dir": output_dir, "num_processes": num_processes, "resume": resume}
        data, eval_data = tables
        self.data = with_encoding(data, encoding)
        self.eval_data = with_encoding(eval_data, encoding if has_text_files(eval_data) else None)
        self.texts = self.eval_texts = Texts([])
        self.columns = Columns()
        self.report: Report = {}

    def read(self, columns: Columns, rating: str | None = None, **options: Any) -> Texts:
        """Read both tables, so that a fault in either shows before any work. Return the training rows."""
        self.columns = columns
        self.texts = read_texts(self.data, columns, rating, **options)
        if self.eval_data is not None:
            self.eval_texts = unseen_rows(read_texts(self.eval_data, columns, rating, **options), self.texts)
        return self.texts

    def checked_reward(self, reward: Any, weights: Sequence[float] | None) -> Reward:
        """Return the rewards as one, after checking that both tables have the columns that each asks for."""
        for function in filter(callable, listed(reward)):
            check_arguments(function, list(self.texts.rows[0].columns), "the data")
            if self.eval_texts:
                check_arguments(function, list(self.eval_texts.rows[0].columns), "eval_data")
        return combined(reward, weights)

    @contextmanager
    def opened(self, n_rows: int = 0, reward: Any = None, environment: Any = None, **arguments: Any) -> Iterator[Run]:
        """Settle the defaults that follow the data, and open the run. `arguments` are recorded like settings."""
        recipe = self.defaults.updated(self.given)
        self.recipe = recipe.updated(recipe.defaults_for(n_rows)).updated(self.given)
        if len(self.given) < len(recipe.flat()) - len(Recipe().flat()):  # a whole recipe is bound to hold unused ones
            self.recipe.warn_of_unused(self.given, self.defaults)

        rewards = listed(reward)
        names = [os.fspath(one) for one in rewards if isinstance(one, str | os.PathLike)]
        code = {
            "reward": [describe_function(one) for one in rewards if callable(one)],
            "environment": environment and describe_function(environment),
        }
        config = {
            "model": name_of_model(self.model),
            "data_digest": self._digest(self.data, is_for_reset=environment is not None),
            **self.recipe.flat(),
            **{f"columns.{role}": name for role, name in asdict(self.columns).items()},
            **{name: np.asarray(value).tolist() for name, value in arguments.items()},
            "reward": names,
            "encoding": self.encoding,
        }
        self.run = Run(self.name, config, code=code, inputs=[self.model, *names], **self.run_options)
        with closing(self.run), ExitStack() as stack:
            if self.run.is_under_torchrun:
                stack.enter_context(ranks.distributed())
            if torchrun.rank() > 0:
                stack.enter_context(redirect_stdout(io.StringIO()))
            self.run.use_workers()
            yield self.run

    def load_model(self, seq2seq: bool = False) -> LanguageModel:
        """Return the model that training starts from, set to read these rows."""
        model = starting_model(self.model, self.recipe.precision, BITS[self.recipe.frozen_weights], seq2seq=seq2seq)
        set_format(model, self.texts, self.recipe)
        if model.template and "strftime_now" in str(model.tokenizer.chat_template):
            self.texts = self.texts.with_options(today=self.start_date)
            self.eval_texts = self.eval_texts.with_options(today=self.start_date)
        return model

    @property
    def start_date(self) -> str:
        """For a chat template that writes the date, so that a run resumed tomorrow has the same prompts."""
        return self.run.record["started"][:10]

    def show(self, report: Report) -> None:
        """Print the report of the data, and keep it for results.json."""
        self.report = report | describe_dropped(self.eval_texts, "rows of eval_data")
        print_report(self.report)

    def fit(self, learner: Learner) -> Any:
        """Train, and return the policy. A lesson may show a run that learns nothing, but a user's call is refused."""
        policy = learner.fit(self.run)
        if not isinstance(self.run_options["output_dir"], StageFolder):
            learner.check_result(self.run.log(learner.name).read())
        return policy

    def finish(self, policy: P, stage: str, evaluate: Callable[[], HeldOut]) -> P:
        is_new = save_policy(self.run, policy)
        self.write_results(stage, evaluate, is_new)
        return policy

    def write_results(self, stage: str, evaluate: Callable[[], HeldOut], is_new: bool) -> None:
        """Evaluate on `eval_data`, and write the results, unless the run was only loaded and has these already."""
        held_out = None
        if self.eval_data is not None:
            held_out = {} if is_new else read_record(self.run.directory / "results.json").get("held_out", {})
            data_digest = self._digest(self.eval_data, is_for_reset=bool(self.run.record["code"]["environment"]))
            if held_out.get("data_digest") != data_digest:
                held_out = evaluate().record() | {"data_digest": data_digest}
                is_new = True
            print_held_out(held_out)
        if is_new:
            write_results(self.run, stage, self.report, held_out)

    @staticmethod
    def _digest(table: Any, is_for_reset: bool) -> str | None:
        if is_for_reset and isinstance(table, list | tuple):  # such rows may hold any object
            return digest(table)
        return None if table is None else fingerprint(table)


def set_format(model: LanguageModel, texts: Texts, recipe: Recipe) -> None:
    """Set how `model` reads these rows, and later its prompts. Where nothing says, a starting policy keeps its way."""
    if recipe.chat_format == "template" and not (model.is_causal and model.tokenizer.chat_template):
        raise WorkbookError("chat_format is 'template', but the model has no chat template. Leave it out.")
    model.chat_format = recipe.chat_format or model.chat_format
    model.rewards_get_messages = recipe.as_chat is True

    strings = [row for row in texts.rows if row.prompt and not row.is_chat]
    has_prompt_column = strings and texts.columns and not has_all(texts.columns[:1], ["text"])
    has_conversations = any(row.is_chat or row.lead or row.options for row in texts.rows)
    if recipe.as_chat is not None:
        model.string_prompt = "user_turn" if recipe.as_chat else "text"
    elif model.template and strings and all(model.template.written_out(row.prompt) for row in strings):
        model.string_prompt = "text"
    elif has_conversations or (model.template and has_prompt_column):
        model.string_prompt = "user_turn"


def listed(reward: Any) -> list[Any]:
    return list(reward) if isinstance(reward, list | tuple) else [reward]


def refuse_unused(reason: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value:
            raise WorkbookError(f"{name}= would have no effect, since {reason}.")


def is_stored(run: Run, *parts: str) -> bool:
    """Return whether the run was only loaded, and these folders of its result are whole."""

    def check() -> bool:
        has_same_budget = run.record["config"].get("kl_budget") == run.config.get("kl_budget")
        is_whole = all(is_intact(run.directory / part) for part in parts) and (run.directory / "results.json").exists()
        return run.is_finished and has_same_budget and is_whole

    return torchrun.on_rank_zero("is_stored", check)


def save_policy(run: Run, policy: TextPolicy) -> bool:
    """Save the run's policy, and return True. If it is there already, make `policy` compute as the stored one does."""
    folder = run.directory / "policy"
    if is_stored(run, "policy"):
        restore_precision(policy.model, read_record(folder / "policy.json"))
        return False
    policy.write(folder)
    return True


def write_results(
    run: Run, stage: str, report: Mapping[str, Any] | None = None, held_out: dict[str, Any] | None = None
) -> None:
    """Finish the run. Its metrics are the last line of the stage's log, and the figures on `eval_data`."""
    last_line = [{}, *run.log(stage).read()][-1]
    metrics = {name: value for name, value in last_line.items() if isinstance(value, float)}
    more: dict[str, Any] = {"data": dict(report or {})}
    if held_out:
        metrics |= held_out_metrics(held_out)
        more["held_out"] = held_out
    run.write_results(metrics, **more)
    run.say(f"Saved in {run.directory}")
