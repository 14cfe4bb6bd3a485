"""What `train_ppo` and `train_grpo` do when they are given an environment."""

import warnings
from typing import Any

from course_lib.core.chat import shown
from course_lib.core.environments import MakeEnvironment, cuts
from course_lib.core.errors import WorkbookError
from course_lib.core.turns import n_cut_turns
from course_lib.data.tables import read_starts
from course_lib.methods.online import OnlineLearner
from course_lib.policies.text_policy import TextPolicy
from course_lib.recipes.calls import Call
from course_lib.recipes.held_out import HeldOut, evaluate_games
from course_lib.recipes.reports import describe_values, print_report

N_TRIALS = 16
HELD_OUT_SEEDS = (0, 2**20)  # which neither training nor `collect` gives an environment


def train_in_environment(method: type[OnlineLearner], call: Call, environment: MakeEnvironment) -> TextPolicy:
    if call.recipe.as_chat is False:
        raise WorkbookError("An environment's text is always a user's turn, so as_chat cannot be False.")
    starts = read_starts(call.data)
    eval_starts = [] if call.eval_data is None else read_starts(call.eval_data)
    known = set(map(repr, starts))
    if n_known := sum(bool(row) and repr(row) in known for row in eval_starts):
        warnings.warn(f"{n_known} of the rows of eval_data are in data too, so are not held out.", stacklevel=4)

    with call.opened(environment=environment) as run:
        recipe, base = call.recipe, call.load_model()
        if base.string_prompt == "text":
            base.string_prompt = "unexpected"
        for start in [*starts, *eval_starts]:
            start.options = {"today": call.start_date, **start.options}
        learner = method(base, starts, None, getattr(recipe, method.name), environment=environment, seed=recipe.seed)
        report = _try_environment(learner, eval_starts)
        policy = learner.fit(run)

        def evaluate() -> HeldOut:
            seeds = (recipe.seed, *HELD_OUT_SEEDS)
            return evaluate_games(
                base, policy, [learner.played(eval_starts, seeds, one) for one in (base, policy.model)]
            )

        return call.finish(policy, method.name, report, evaluate)


def _try_environment(learner: OnlineLearner, eval_starts: list[Any]) -> dict[str, Any]:
    """Play a few episodes, so that a broken environment shows before training. Print a report, and return it."""
    base, starts = learner.reference, learner.prompts
    tried = [starts[len(starts) * n // N_TRIALS] for n in range(N_TRIALS)]
    episodes = learner.played(tried, learner.seed, base)
    if eval_starts:
        learner.played(eval_starts[:1], learner.seed, base)

    turns = episodes.notes["turn"].amax(1).tolist()
    returns = episodes.returns.tolist()
    report = {
        "rows read": len(starts),
        "given to reset": ", ".join(map(str, starts[0])) or "nothing",
        "format": "the model's chat template" if base.template else "User: and Assistant:",
        "rewards before training": describe_values(returns),
        "turns an episode": describe_values(turns),
        **dict(cuts([start.where for start in tried], turns, episodes.ended.tolist(), learner.config.max_turns)),
        f"turns cut at {learner.sampling.max_new_tokens} tokens": f"{n_cut_turns(base, episodes)} of {sum(turns)}",
        "examples": shown(base, episodes[:: N_TRIALS // 3]),
    }
    print_report(report)
    if min(returns) == max(returns):
        warnings.warn(
            f"All of {N_TRIALS} trial episodes got the reward {returns[0]:g}. While rewards are constant, there is "
            "nothing to learn from. Check the environment, or first teach the form of an action with train_bc.",
            stacklevel=5,
        )
    return report
