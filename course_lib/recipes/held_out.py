"""Before and after: what training changed on rows that it never saw, in a small table and a few samples."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core.chat import Prompt, continuations, marked_tokens, prompt_tokens, shown, turn_episodes
from course_lib.core.episodes import Episodes, Pairs
from course_lib.core.messages import Row
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import Reward, score, scores_apart
from course_lib.core.seeding import seeded
from course_lib.methods.evaluation import repetition, standard_error, with_kl, with_room
from course_lib.methods.reward_model import accuracy, bradley_terry_loss
from course_lib.policies.reward_function import RewardModel
from course_lib.policies.steering import ILQLPolicy
from course_lib.policies.text_policy import Sampling, TextPolicy

N_SHOWN = 3
OPENING = 4  # tokens. Fewer would not tell a model what kind of text this is


class Measure(NamedTuple):
    before: Float[Tensor, "rows"]
    after: Float[Tensor, "rows"]
    better: int = 0  # +1 if it should rise, −1 if it should fall, and 0 if it is only watched


@dataclass(frozen=True)
class HeldOut:
    measures: dict[str, Measure]
    samples: list[dict[str, str]] = field(default_factory=list)

    def record(self) -> dict[str, Any]:
        """Return the record for results.json. Both sides have the same rows, so the change has a smaller error."""
        figures = {}
        for name, (before, after, _) in self.measures.items():
            applies = ~(before.isnan() | after.isnan())
            sides = {"before": before[applies], "after": after[applies], "change": (after - before)[applies]}
            figures[name] = {side: [float(one.mean()), standard_error(one)] for side, one in sides.items()}
        changes = [(measure.better, *figures[name]["change"]) for name, measure in self.measures.items()]
        return {
            "rows": len(next(iter(self.measures.values())).after),
            "figures": figures,
            "has_improved": any(better * change > 2 * error for better, change, error in changes),
            "samples": self.samples,
        }


def held_out_metrics(record: dict[str, Any]) -> dict[str, float]:
    suffixes = {"before": "_before", "after": "", "change": "_change"}
    return {
        f"eval_{name}{suffixes[side]}{kind}": value
        for name, figure in record["figures"].items()
        for side, values in figure.items()
        for kind, value in zip(("", "_stderr"), values, strict=True)
    }


def print_held_out(record: dict[str, Any]) -> None:
    def cell(values: list[float | None], side: str) -> str:
        mean, error = (math.nan if value is None else value for value in values)  # JSON has no NaN
        return f"{mean:{'+' * (side == 'change')}.3f} ± {error:.3f}"

    table = {name: {side: cell(one, side) for side, one in sides.items()} for name, sides in record["figures"].items()}
    print(f"\nOn {record['rows']} held-out rows, with standard errors:")
    print(pd.DataFrame(table).T.to_string(col_space=17))
    for sample in record["samples"]:
        print("".join(f"\n{name:>8}: {text!r}" for name, text in sample.items()))
    if not record["has_improved"]:
        warnings.warn(
            "Nothing improved on the held-out rows by more than two standard errors. Read the samples and "
            "metrics.jsonl. More steps, another lr, or more held-out rows may help.",
            stacklevel=4,
        )


def evaluate_cloning(base: LanguageModel, policy: TextPolicy, episodes: Episodes, rows: Sequence[Row]) -> HeldOut:
    """Measure the loss, in nats a token."""
    counts = episodes.action_mask.sum(1)
    before, after = (_per_token(-model.all_log_probs(episodes, 16).sum(1), counts) for model in (base, policy.model))
    return HeldOut({"loss": Measure(before, after, -1)}, _side_by_side(base, policy, rows))


def evaluate_dpo(base: LanguageModel, policy: TextPolicy, pairs: Pairs, rows: Sequence[Row]) -> HeldOut:
    """Measure the margin, log p(chosen) − log p(rejected), and as accuracy the share of pairs in which it grew."""
    log_probs = (model.paired_log_probs(pairs) for model in (base, policy.model))
    before, after = (chosen.sum(1) - rejected.sum(1) for chosen, rejected in log_probs)
    ranked = Measure(accuracy(before, before), accuracy(after, before), +1)
    return HeldOut({"accuracy": ranked, "margin": Measure(before, after, +1)}, _side_by_side(base, policy, rows))


def evaluate_reward_model(reward: RewardModel, pairs: Pairs, rows: Sequence[Sequence[Row]]) -> HeldOut:
    """Measure accuracy and loss. The head starts at zero, so before training every pair ties."""
    scores, tie = (reward.score(pairs.chosen), reward.score(pairs.rejected)), torch.zeros(len(pairs))
    measures = {
        "accuracy": Measure(accuracy(tie, tie), accuracy(*scores), +1),
        "loss": Measure(bradley_terry_loss(tie, tie), bradley_terry_loss(*scores), -1),
    }
    samples = [
        {
            name: f"({side[n]:+.2f}) {_end(row.text)}"
            for name, side, row in zip(("chosen", "rejected"), scores, pair, strict=True)
        }
        for n, pair in enumerate(rows[:N_SHOWN])
    ]
    return HeldOut(measures, samples)


def evaluate_ratings(
    base: LanguageModel, policy: ILQLPolicy, episodes: Episodes, rows: Sequence[Row], trained_on: Sequence[float]
) -> HeldOut:
    """Measure the squared error of the predicted rating, against that of the mean. A column cannot rate new texts."""
    known = torch.tensor(trained_on, dtype=torch.float64)
    ratings = ((episodes.returns - known.mean()) / known.std()).float()  # in the units of training
    errors = Measure(ratings**2, (policy.predicted_scores(episodes) - ratings) ** 2, -1)
    return HeldOut({"rating_error": errors}, _side_by_side(base, policy, rows))


def evaluate_turn_rewards(
    base: LanguageModel, policy: ILQLPolicy, episodes: Episodes, rows: Sequence[Row], trained_on: Episodes
) -> HeldOut:
    """Like `evaluate_ratings`, for the last turn alone. An earlier turn's Q is of better play than the data's."""
    unit = float(trained_on.returns.double().std())
    known, rewards = (one.at_actions(one.rewards)[one.is_last] / unit for one in (trained_on, episodes))
    errors = Measure((rewards - known.mean()) ** 2, (policy.predicted_scores(episodes) - rewards) ** 2, -1)
    return HeldOut({"last_reward_error": errors}, _side_by_side(base, policy, rows))


def evaluate_reward(base: LanguageModel, policy: TextPolicy, prompts: Sequence[Prompt], reward: Reward) -> HeldOut:
    """Score one response to each prompt, before and after training."""
    both = _both_sampled(base, policy, prompts)
    with seeded(policy.sampling.seed):
        before, after = (scores_apart(reward, base, episodes, prompts) for episodes in both)
    names = sorted(before.keys() & after.keys())
    measures = {name: Measure(before[name], after[name], int(name == "reward")) for name in names}
    if isinstance(policy, ILQLPolicy):  # some of its gain or loss comes from cloning the data, and not from steering
        kl, (fitted, limit) = both[1].notes["kl"].sum(1), with_room(policy, prompts)
        with seeded(policy.sampling.seed):
            unsteered = score(reward, base, policy.continued(fitted, beta=0, max_new_tokens=limit), prompts)
        measures["reward_from_beta_0"] = Measure(unsteered, after["reward"])
    else:
        kl = with_kl(both[1], policy.model, base).notes["kl"].sum(1)
    return HeldOut(measures | {"kl": Measure(torch.zeros_like(kl), kl)} | _health(both), _samples(base, prompts, both))


def evaluate_games(base: LanguageModel, policy: TextPolicy, both: list[Episodes]) -> HeldOut:
    """Compare `both`: the episodes that `base` played, and those that `policy` did."""
    turns, kl = [one.notes["turn"].amax(1).float() for one in both], with_kl(both[1], policy.model, base).notes["kl"]
    measures = {
        "reward": Measure(both[0].returns, both[1].returns, +1),
        "kl": Measure(torch.zeros(len(kl)), kl.sum(1)),
        "turns": Measure(turns[0], turns[1]),
        "ended_share": Measure(both[0].ended.float(), both[1].ended.float()),
    }
    games = zip(*(shown(base, episodes, N_SHOWN) for episodes in both), strict=True)
    return HeldOut(measures, [{"before": _end(old, 400), "after": _end(new, 400)} for old, new in games])


def evaluate_temperature(
    base: LanguageModel, policy: TextPolicy, prompts: Sequence[Prompt], temperature: float
) -> HeldOut:
    """Measure the log-likelihood a token, under the starting model, of one response to each prompt."""
    both = _both_sampled(base, policy, prompts)
    before, after = (base.all_log_probs(one).sum(1) / one.action_mask.sum(1) for one in both)
    return HeldOut(
        {"loglik": Measure(before, after, 1 if temperature <= 1 else -1)} | _health(both), _samples(base, prompts, both)
    )


def opening_prompts(model: LanguageModel, rows: Sequence[Row]) -> list[Prompt]:
    """Return what comes before each row's first action. A text with no prompt gives its first few tokens."""
    if not any(row.response for row in rows):
        return prompt_tokens(model, rows)
    episodes = turn_episodes(model, marked_tokens(model, rows), model.context)
    prompts, ends = [], episodes.prompt_lengths.tolist()
    for tokens, length, end, row in zip(episodes.tokens.tolist(), episodes.lengths.tolist(), ends, rows, strict=True):
        end = end if row.is_chat or row.prompt else max(end, min(OPENING, length - 2))
        prompts.append(Prompt(tokens[:end], replace(row, response=[] if row.is_chat else "")))
    return prompts


def _per_token(totals: Float[Tensor, "rows"], counts: Tensor) -> Float[Tensor, "rows"]:
    """Return a value for each row, whose mean is Σ totals / Σ counts, and whose standard error is that ratio's."""
    ratio = totals.sum() / counts.sum()
    return ratio + (totals - ratio * counts) / counts.float().mean()


def _both_sampled(base: LanguageModel, policy: TextPolicy, prompts: Sequence[Prompt]) -> list[Episodes]:
    """Sample from the base and from the policy, with the same settings and the same random numbers."""
    fitted, limit = with_room(policy, prompts)
    settings = {name: getattr(policy.sampling, name) for name in Sampling().flat()} | {"max_new_tokens": limit}
    return [one.continued(fitted, label="Sampling", **settings) for one in (TextPolicy(base), policy)]


def _health(both: list[Episodes]) -> dict[str, Measure]:
    """Measure length and repetition, in which a gamed reward often shows first."""
    lengths = [episodes.action_mask.sum(1).float() for episodes in both]
    repeated = [torch.tensor(list(map(repetition, episodes.responses))) for episodes in both]
    return {"length": Measure(lengths[0], lengths[1]), "repetition": Measure(repeated[0], repeated[1])}


def _side_by_side(base: LanguageModel, policy: TextPolicy, rows: Sequence[Row]) -> list[dict[str, str]]:
    prompts = opening_prompts(base, rows[:N_SHOWN])
    return _samples(base, prompts, _both_sampled(base, policy, prompts))


def _samples(model: LanguageModel, prompts: Sequence[Prompt], both: list[Episodes]) -> list[dict[str, str]]:
    asked = [one.row.text if one.row.is_chat else model.decode([one])[0] for one in prompts[:N_SHOWN]]
    columns = zip(asked, *(continuations(model, episodes[:N_SHOWN]) for episodes in both), strict=True)
    return [{"prompt": _end(prompt), "before": old, "after": new} for prompt, old, new in columns]


def _end(text: str, limit: int = 120) -> str:
    return text if len(text) <= limit else f"…{text[-limit:]}"
