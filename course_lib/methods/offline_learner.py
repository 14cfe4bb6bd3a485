"""What cloning, ILQL, DPO and the reward model share: each learns from fixed data."""

from typing import Any, ClassVar

from course_lib.core.chat import openings
from course_lib.core.episodes import Episodes, Pairs
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.methods.learner import Evaluate, Learner
from course_lib.policies.text_policy import Sampling, sample_table


def steps_for(n_rows: int, batch_size: int, epochs: float, fewest: int, most: int) -> int:
    """Return the number of steps in `epochs` passes over the rows, kept between `fewest` and `most`."""
    return min(max(round(epochs * n_rows / batch_size), fewest), most)


class OfflineLearner(Learner):
    """A method that learns from fixed data. Unless `steps` or a config is given, the steps grow with it."""

    defaults: ClassVar[Any]  # a config that has `default_steps`
    data_type: ClassVar[type[Episodes | Pairs]]
    table_call: ClassVar[str]  # the function that trains this method on a table

    def __init__(
        self,
        base: LanguageModel,
        dataset: Any,
        config: Any = None,
        *,
        sampling: Sampling | None = None,
        seed: int = 0,
        evaluate: Evaluate | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(dataset, self.data_type):
            raise WorkbookError(
                f"{type(self).__name__} takes {self.data_type.__name__}, which hold tokens, but was given "
                f"{type(dataset).__name__}. For a table, a file or a list of rows, use course_lib.{self.table_call}."
            )
        if config is None:
            settings.setdefault("steps", self.defaults.updated(settings).default_steps(len(dataset)))
        super().__init__(base, config, seed, evaluate, **settings)
        self.sampling = sampling or self.sampling
        self._dataset = dataset

    def samples(self) -> dict[str, list[Any]]:
        episodes = self._dataset.chosen if isinstance(self._dataset, Pairs) else self._dataset
        return sample_table(self.policy, openings(episodes))

    def training_data(self) -> tuple[Any, ...]:
        return (self._dataset,)
