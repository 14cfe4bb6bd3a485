"""Before and after: what training changed on rows that it never saw, in a small table and a few samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from course_lib.core.chat import Prompt, continuations, marked_tokens, prompt_tokens, shown, whole_texts
from course_lib.core.episodes import Episodes, Pairs
from course_lib.core.messages import Row
from course_lib.core.models import LanguageModel
from course_lib.core.rewards import Reward, score, scores_apart
from course_lib.core.seeding import seeded
from course_lib.data.texts import Texts
from course_lib.methods.evaluation import repetition, standard_error, with_kl, with_objective, with_room
from course_lib.methods.reward_model import accuracy, bradley_terry_loss
from course_lib.policies.reward_function import RewardModel
from course_lib.policies.steering import ILQLPolicy
from course_lib.policies.text_policy import Sampling, TextPolicy

Measures = dict[str, Sequence[Float[Tensor, "rows"]]]  # each metric's values before training, and after
N_SHOWN = 3
OPENING = 4  # tokens. Fewer would not tell a model what kind of text this is


@dataclass(frozen=True)
class HeldOut:
    measures: Measures
    samples: list[dict[str, str]]

    def record(self) -> dict[str, Any]:
        """Return the record for results.json. Both sides have the same rows, so the change has a smaller error."""
        figures = {}
        for name, (before, after) in self.measures.items():
            applies = ~(before.isnan() | after.isnan())
            sides = {"before": before[applies], "after": after[applies], "change": (after - before)[applies]}
            figures[name] = {side: [float(one.mean()), standard_error(one)] for side, one in sides.items()}
        return {"rows": len(after), "figures": figures, "samples": self.samples}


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
        return f"{mean:+.3f} ± {error:.3f}" if side == "change" else f"{mean:.3f} ± {error:.3f}"

    table = {name: {side: cell(one, side) for side, one in sides.items()} for name, sides in record["figures"].items()}
    print(f"\nOn {record['rows']} held-out rows, with standard errors:")
    print(pd.DataFrame(table).T.to_string(col_space=17))
    for sample in record["samples"]:
        print("".join(f"\n{name:>8}: {text!r}" for name, text in sample.items()))


def evaluate_cloning(base: LanguageModel, policy: TextPolicy, episodes: Episodes, rows: Sequence[Row]) -> HeldOut:
    """Measure the loss, in nats a token."""
    counts = episodes.action_mask.sum(1)
    losses = [_per_token(-model.all_log_probs(episodes, 16).sum(1), counts) for model in (base, policy.model)]
    return HeldOut({"loss": losses}, _side_by_side(base, policy, rows))


def evaluate_dpo(base: LanguageModel, policy: TextPolicy, pairs: Pairs, rows: Sequence[Row]) -> HeldOut:
    """Measure the margin, log p(chosen) − log p(rejected), and as accuracy the share of pairs in which it grew."""
    log_probs = (model.paired_log_probs(pairs) for model in (base, policy.model))
    before, after = (chosen.sum(1) - rejected.sum(1) for chosen, rejected in log_probs)
    accuracies = accuracy(before, before), accuracy(after, before)
    return HeldOut({"accuracy": accuracies, "margin": (before, after)}, _side_by_side(base, policy, rows))


def evaluate_reward_model(reward: RewardModel, pairs: Pairs) -> HeldOut:
    """Measure accuracy and loss. The head starts at zero, so before training every pair ties."""
    chosen, rejected = reward.score(pairs.chosen), reward.score(pairs.rejected)
    tie = torch.zeros(len(pairs))
    accuracies = accuracy(tie, tie), accuracy(chosen, rejected)
    losses = bradley_terry_loss(tie, tie), bradley_terry_loss(chosen, rejected)
    texts = [whole_texts(reward.model, side[:N_SHOWN]) for side in (pairs.chosen, pairs.rejected)]
    samples = [
        {"chosen": f"({chosen[n]:+.2f}) {_end(better)}", "rejected": f"({rejected[n]:+.2f}) {_end(worse)}"}
        for n, (better, worse) in enumerate(zip(*texts, strict=True))
    ]
    return HeldOut({"accuracy": accuracies, "loss": losses}, samples)


def evaluate_ratings(
    base: LanguageModel, policy: ILQLPolicy, episodes: Episodes, texts: Texts, trained_on: Episodes
) -> HeldOut:
    """Measure the squared error of the predicted rating, against that of the mean. A column cannot rate new texts.

    Of a game, only the last turn's reward is predicted: an earlier turn's Q is of better play than the data's.
    """
    known, ratings = (one.at_actions(one.rewards)[one.is_last].double() for one in (trained_on, episodes))
    unit = trained_on.returns.double().std()
    zero = 0 if texts.turn_rewards else known.mean()  # as in training
    predicted = zero + unit * policy.predicted_scores(episodes).double()
    errors = [((guess - ratings) / unit) ** 2 for guess in (known.mean(), predicted)]
    name = "last_reward_error" if texts.turn_rewards else "rating_error"
    return HeldOut({name: errors}, _side_by_side(base, policy, texts.rows))


def evaluate_reward(base: LanguageModel, policy: TextPolicy, prompts: Sequence[Prompt], reward: Reward) -> HeldOut:
    """Score one response to each prompt, before and after training."""
    both = _both_sampled(base, policy, prompts)
    with seeded(policy.sampling.seed):
        before, after = (scores_apart(reward, base, episodes, prompts) for episodes in both)
    measures: Measures = {name: (before[name], after[name]) for name in sorted(before.keys() & after.keys())}
    if isinstance(policy, ILQLPolicy):  # some of its gain or loss comes from cloning the data, and not from steering
        fitted, limit = with_room(policy, prompts)
        with seeded(policy.sampling.seed):
            unsteered = score(reward, base, policy.continued(fitted, beta=0, max_new_tokens=limit), prompts)
        measures["reward_from_beta_0"] = unsteered, after["reward"]
        kl = both[1].notes["kl"].sum(1)
    else:
        kl = with_kl(both[1], policy.model, base).notes["kl"].sum(1)
    measures["kl"] = torch.zeros_like(kl), kl
    return HeldOut(measures | _health(both), _samples(base, prompts, both))


def evaluate_games(base: LanguageModel, policy: TextPolicy, both: list[Episodes]) -> HeldOut:
    """Compare `both`: the episodes that `base` played, and those that `policy` did."""
    kl = with_kl(both[1], policy.model, base).notes["kl"].sum(1)
    measures: Measures = {
        "reward": [episodes.returns for episodes in both],
        "kl": (torch.zeros_like(kl), kl),
        "turns": [episodes.notes["turn"].amax(1).float() for episodes in both],
        "ended_share": [episodes.ended.float() for episodes in both],
    }
    games = zip(*(shown(base, episodes, N_SHOWN) for episodes in both), strict=True)
    return HeldOut(measures, [{"before": _end(old, 400), "after": _end(new, 400)} for old, new in games])


def evaluate_lhts(base: LanguageModel, policy: TextPolicy, rows: Sequence[Row], temperature: float) -> HeldOut:
    """Measure E[log p / T − log q] on one response to each prompt, also against per-token temperature T."""
    prompts = opening_prompts(base, rows)
    both = _both_sampled(base, policy, prompts)
    fitted, limit = with_room(policy, prompts)
    myopic = TextPolicy(base, policy.sampling).continued(fitted, temperature=temperature, max_new_tokens=limit)
    samplers = (both[0], base, 1.0), (both[1], policy.model, 1.0), (myopic, base, temperature)
    before, after, myopic = (with_objective(one, model, base, temperature, at) for one, model, at in samplers)
    compared = {"objective": (before, after), "objective_from_per_token": (myopic, after)}
    measures: Measures = {name: [one.notes["objective"].sum(1) for one in pair] for name, pair in compared.items()}
    measures["loglik"] = [one.notes["log_p"].sum(1) / one.action_mask.sum(1) for one in (before, after)]
    return HeldOut(measures | _health(both), _samples(base, prompts, both))


def opening_prompts(model: LanguageModel, rows: Sequence[Row]) -> list[Prompt]:
    """Return what comes before each row's first action. A text with no prompt gives its first few tokens."""
    if not any(row.response for row in rows):
        return prompt_tokens(model, rows)
    prompts = []
    for row, marked in zip(rows, marked_tokens(model, rows), strict=True):
        end = [is_action for _, is_action in marked].index(True)
        if not row.is_chat and not row.prompt:
            end = max(end, min(OPENING, len(marked) - 2), 1)
        prompts.append(Prompt([token for token, _ in marked[:end]], replace(row, response=[] if row.is_chat else "")))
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


def _health(both: list[Episodes]) -> Measures:
    """Measure length and repetition, in which a gamed reward often shows first."""
    lengths = [episodes.action_mask.sum(1).float() for episodes in both]
    repeated = [torch.tensor(list(map(repetition, episodes.responses))) for episodes in both]
    return {"length": lengths, "repetition": repeated}


def _side_by_side(base: LanguageModel, policy: TextPolicy, rows: Sequence[Row]) -> list[dict[str, str]]:
    prompts = opening_prompts(base, rows[:N_SHOWN])
    return _samples(base, prompts, _both_sampled(base, policy, prompts))


def _samples(model: LanguageModel, prompts: Sequence[Prompt], both: list[Episodes]) -> list[dict[str, str]]:
    asked = [one.row.text if one.row.is_chat else model.decode([one])[0] for one in prompts[:N_SHOWN]]
    columns = zip(asked, *(continuations(model, episodes[:N_SHOWN]) for episodes in both), strict=True)
    return [{"prompt": _end(prompt), "before": old, "after": new} for prompt, old, new in columns]


def _end(text: str, limit: int = 120) -> str:
    return text if len(text) <= limit else f"…{text[-limit:]}"
