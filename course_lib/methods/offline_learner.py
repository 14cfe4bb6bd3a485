"""What cloning, ILQL, DPO and the reward model share: each learns from fixed data."""

from typing import Any, ClassVar

from course_lib.core.episodes import Episodes, Pairs
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.methods.learner import Evaluate, Learner
from course_lib.policies.text_policy import Sampling


def steps_for(n_rows: int, batch_size: int, epochs: float, fewest: int, most: int) -> int:
    """Return the number of steps in `epochs` passes over the rows, kept between `fewest` and `most`."""
    return min(max(round(epochs * n_rows / batch_size), fewest), most)


class OfflineLearner(Learner):
    """A method that learns from fixed data. Unless `steps` or a config is given, the steps grow with the data."""

    defaults: ClassVar[Any]  # a config that has `default_steps`
    data_type: ClassVar[type[Episodes | Pairs]]
    table_call: ClassVar[str]  # the function that trains this method on a table

    def __init__(
        self,
        base: LanguageModel,
        data: Episodes | Pairs,
        config: Any = None,
        seed: int = 0,
        evaluate: Evaluate | None = None,
        **settings: Any,
    ) -> None:
        self.check_data(data)
        if config is None:
            steps = self.defaults.updated(settings).default_steps(len(data))
            settings = {"steps": steps} | settings
        super().__init__(base, config, seed, evaluate, **settings)

    def check_data(self, data: Any) -> None:
        if not isinstance(data, self.data_type):
            raise WorkbookError(
                f"{type(self).__name__} takes {self.data_type.__name__}, which hold tokens, but was given "
                f"{type(data).__name__}. For a table, a file or a list of rows, use course_lib.{self.table_call}."
            )

    def fitted_sampling(self, default: Sampling) -> Sampling:
        """Return `default` with this learner's seed, and with no more new tokens than the model has room for."""
        max_new_tokens = min(default.max_new_tokens, self.model.context - 1)
        return default.updated({"max_new_tokens": max_new_tokens, "seed": self.seed})
