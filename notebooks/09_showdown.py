# ---
# jupyter:
#   jupytext:
#     formats: py:percent,ipynb
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 9. Showdown: which method, when?
#
# **Every method buys reward with KL. Given the same reward, and the same number of calls to it, which gets the best
# price?**
#
# Papers often compare methods by reward alone, each at its own distance from the reference. On the graph we can do
# better: put them all on one chart, beside the best that is possible. Then we draw the same chart for English. We add
# the two methods that you are likeliest to meet today, DPO and GRPO. Each is a short step from something that you know.
#
# By the end you will be able to
#
# - derive GRPO from PPO, and write it and DPO as short loops;
# - set up a fair comparison, and read its chart of reward against KL;
# - choose a method from the data and the reward that you have.
#
# The lesson uses `distilgpt2` and a sentiment classifier. Reading, with the exercises, takes about 90 minutes.

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" needs a GPU
seed = 0  # chooses the graph, and the seeds of the runs
num_processes = 1
output_dir = None  # None is a new folder under runs/
resume = None  # True goes on with the latest run of these settings, or loads it
overrides = {}  # such as {"n_walks": 1024}, or {"dpo.kl_coef": 0.1} for the text
model = None  # a Hub id or a folder; None is the profile's, distilbert/distilgpt2
reward_model = None  # a sentiment classifier; None is the profile's, DistilBERT fine-tuned on SST-2

# %% tags=["hide-cell"]
import copy
import math
from functools import cache

import numpy as np
import pandas as pd
import torch

from course_lib import Classifier, load_model, rollout
from course_lib.classroom import plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson9_showdown as kit
from course_lib.classroom.text import table
from course_lib.classroom.widgets import Explorer, Slider
from course_lib.methods import DPO, GRPO, ILQL, PPO, Cloning, Pairs, Sampling, Steering, TextPolicy, score, whole_texts
from course_lib.methods.evaluation import distinct2, with_kl
from course_lib.tasks.selecting import best_for_each_prompt, labelled_pairs
from course_lib.tasks.sentiment import HELD_OUT_OPENERS, TRAINING_OPENERS, repeat_to
from course_lib.tasks.walks import offline, solver
from course_lib.tasks.walks.frontier import Frontier, start_prompts
from course_lib.tasks.walks.graph import random_graph
from course_lib.tasks.walks.language import network_policy, random_walker

lesson = Lesson("09_showdown", kit.PROFILES, globals())

# The second half needs these. Loading them now means that a wrong name shows at once.
base = load_model(lesson.config.model, lesson.config.precision)
classifier = Classifier(lesson.config.reward_model, lesson.config.precision)

# %% [markdown]
# ## The rules
#
# 1. **One start.** Every method starts from the same reference: a transformer that is exactly the random walker.
# 2. **One reward.** It is the return of a whole walk, given at its end. Even ILQL sees no reward for a single move.
# 3. **One budget.** A *reward call* is one walk scored. Calls are often what costs most: a person's time, or a large
#    model's. Every trained policy gets `n_walks` of them, and a wrapper counts them. There are no trial runs. Each
#    method's settings were chosen beforehand, on other graphs.
# 4. **One yardstick.** Lesson 4's **frontier** gives the most return that a policy can have for its KL from the
#    reference. A policy's **gap** is how far it lies below the frontier, at its own KL, as a share of the **range**
#    from the reference's return to the best one. Return and KL are both exact, so a point above the frontier could
#    only be a bug.

# %% alt="Three rows of boxes. Best-of-n writes several responses, scores them and keeps the best. Offline methods score one data set and train on it. Online methods write a batch, score it and update, in a loop." caption="The methods differ in when they call the reward (orange): for every answer, once before training, or throughout it." tags=["remove-input"]
plots.diagram("reward_calls")

# %% [markdown]
# A method that has a KL coefficient $c$ is run at three: those whose optima gain a half, three quarters and nine tenths
# of the range. Every run is repeated with three seeds.

# %%
config = lesson.settings(n_walks=4096, n_seeds=3, targets=(0.5, 0.75, 0.9))
graph = random_graph(config.seed)
frontier, starts = Frontier(graph), start_prompts(graph)
kl_coefs = [frontier.kl_coef_for(share) for share in config.targets]
seeds = range(config.seed * config.n_seeds, (config.seed + 1) * config.n_seeds)
references = {one: random_walker(graph, seed=one) for one in seeds}
board = {}  # for each method, a table with a row for each policy


class Counted:
    """A reward that counts the texts it scores in this kernel. It misses a stage that is loaded, or run by workers."""

    def __init__(self, reward):
        self.reward, self.calls = reward, 0

    def __call__(self, texts):
        self.calls += len(texts)
        return self.reward(texts)


def entry(setting, point, calls=0):
    gained = (point.reward - frontier.rewards[0]) / frontier.range
    return {"setting": setting, **point._asdict(), "gained": gained, "gap": frontier.gap(point), "calls": calls}


def point_of(network):
    return frontier.point(network_policy(network, graph))


print(f"The range is from {frontier.rewards[0]:.2f} to {frontier.best:.2f}. The coefficients are {kl_coefs}.")

# %% [markdown]
# ## Best-of-n: no training at all
#
# The simplest way to more reward is to sample $n$ responses, score them, and keep the best. Its distribution is known
# exactly: the best of $n$ is at most $r$ only if all of them are, so
#
# $$P(\text{best} \le r) = P(\text{one} \le r)^n.$$
#
# It pays at answering time, so no single budget fits it. We put it on the same chart, by its reward and KL, and keep
# its bill apart. The calls that train one policy buy `n_walks` / $n$ of its answers. For fewer answers than that it is
# the cheaper way, and for more it is over the budget.
#
# ### Exercise 1: the best of n (medium, 15 minutes)
#
# Each row of `chances` gives one prompt's chance of each reward, from the lowest reward to the highest. Return the same
# for the best of `n` draws.


# %%
def my_chances_of_best(chances, n):  # chances and result: [prompts, rewards]
    raise NotImplementedError


chances_of_best = kit.CHANCES_OF_BEST.check(my_chances_of_best)
chances_of_best

# %% [markdown]
# Here is the chart that we will fill, with $n$ = 2, 4, 8, 16 and 64 from left to right. The reference is at the lower
# left, and the dashed line is the frontier. The right panel magnifies the gaps.

# %% alt="Two panels against KL. On the left, five points for best-of-n follow just under a dashed curve that rises and flattens. On the right, their gap from it shrinks to nothing as the KL grows." caption="Best-of-n on the graph, beside the exact frontier (dashed). With no training at all, it comes close to the most return that its KL can buy."
board["best_of_n"] = pd.DataFrame(entry(n, frontier.best_of(n, chances_of_best.function)) for n in (2, 4, 8, 16, 64))
kit.plot_board(board, frontier.kls, frontier.rewards, "mean return", has_gaps=True)

# %% [markdown]
# ## Cloning, filtered cloning and ILQL
#
# An offline method spends its whole budget at once, on walks of the reference. These three and DPO all get the same
# ones. As in lesson 1, the filter keeps the best walks *from each start*. Plain cloning keeps them all, so it needs no
# scores.

# %%
scored, offline_calls = {}, {}
for one, reference in references.items():
    reward = Counted(graph.returns_of)
    walks = offline.paired_walks(graph, frontier.reference, config.n_walks, one)
    scored[one] = walks.with_scores(score(reward, reference, walks))
    offline_calls[one] = reward.calls

cloning = lesson.settings("walks.cloning", lr=3e-3, steps=80, batch_size=128)
for method, shares in {"bc": [1], "filtered_bc": [0.25, 0.05]}.items():
    rows = []
    for one, reference in references.items():
        for share in shares:
            kept = best_for_each_prompt(scored[one], share)
            clone = lesson.train(f"clone-{share}-{one}", Cloning, reference, kept, config=cloning, seed=one)
            rows.append(entry(share, point_of(clone.model), offline_calls[one] if share < 1 else 0))
    board[method] = pd.DataFrame(rows)

# %% [markdown]
# One ILQL run gives a whole curve, by moving β. With `awac_scale=0` it clones nothing, and steers the reference itself.

# %%
ilql = lesson.settings("walks.ilql", lr=2e-3, steps=300, batch_size=64, tau=0.7, awac_scale=0)
betas, rows = (0.25, 0.5, 1, 2, 5), []
for one, reference in references.items():
    readout = offline.read_out(lesson.train(f"ilql-{one}", ILQL, reference, scored[one], config=ilql, seed=one), graph)
    rows += [entry(beta, frontier.point(readout.policy(Steering(beta=beta))), offline_calls[one]) for beta in betas]
board["ilql"] = pd.DataFrame(rows)

# %% [markdown]
# ## DPO: the policy is its own reward model
#
# RLHF fitted a reward model to comparisons, and then ran PPO on it. *Direct preference optimisation* does both in one
# supervised step. Write $\ell(x) = \log \pi(x) - \log \pi_{\text{ref}}(x)$ for a whole response's log-ratio. DPO takes
# $c\, \ell(x)$ as the policy's **implicit reward**, and fits it with lesson 5's Bradley-Terry loss. Lesson 14 derives
# that, and shows where it fails. Here we need only the result:
#
# $$L = -\log \sigma\Big(c\, \big(\ell(\text{chosen}) - \ell(\text{rejected})\big)\Big).$$
#
# ### Exercise 2: DPO's loss (medium, 10 minutes)
#
# `chosen` and `rejected` are the log-ratios $\ell$. Return a loss for each pair.


# %%
def my_dpo_loss(chosen, rejected, kl_coef):  # chosen, rejected and result: [pairs]
    raise NotImplementedError


dpo_loss = kit.DPO_LOSS.check(my_dpo_loss)
dpo_loss

# %% [markdown]
# We make each comparison from two walks with the same start, and choose the first with chance $\sigma(R_1 - R_2)$. With
# such labels, and enough of them, the least loss is at lesson 4's optimum. A scored walk can be in several pairs for no
# more reward calls, so we pair each with the next three.
#
# Here is all of DPO. It samples nothing, and never calls the reward.


# %%
def comparisons(walks, seed):
    start = walks.tokens[:, 0]
    order = start.argsort(stable=True)
    rows = torch.cat([torch.stack([order[:-k], order[k:]], dim=1) for k in (1, 2, 3)])
    same_start = start[rows[:, 0]] == start[rows[:, 1]]
    return labelled_pairs(walks[rows[same_start].flatten()], seed)


def log_ratio(walks):
    return walks.at_positions(network.log_probs(walks) - reference.log_probs(walks)).sum(1)


reference, pairs, c = references[seeds[0]], comparisons(scored[seeds[0]], seeds[0]), kl_coefs[0]
network = copy.deepcopy(reference).requires_grad_()
optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
for step in range(40):
    batch = pairs[np.random.default_rng(step).integers(len(pairs), size=128).tolist()]
    loss = dpo_loss.function(log_ratio(batch.chosen), log_ratio(batch.rejected), c).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

result = entry(c, point_of(network))
print(f"It gained {result['gained']:.0%} of the range. The optimum for c = {c} gains {config.targets[0]:.0%}.")

# %% [markdown]
# The library's `DPO` is that loop, with a falling learning rate, and with the reference's log-probabilities computed
# only once.


# %%
class MyDPO(DPO):  # with your loss, once it is right
    loss = staticmethod(dpo_loss.function)


dpo = lesson.settings("walks.dpo", lr=6e-3, steps=80, batch_size=192)
rows = []
for one, reference in references.items():
    pairs = comparisons(scored[one], one)
    for c in kl_coefs:
        tuned = lesson.train(f"dpo-{c}-{one}", MyDPO, reference, pairs, config=dpo, kl_coef=c, seed=one)
        rows.append(entry(c, point_of(tuned.model), offline_calls[one]))
board["dpo"] = pd.DataFrame(rows)

# %% [markdown]
# ## GRPO: PPO without the critic
#
# PPO needs its critic mainly as a baseline. *Group relative policy optimisation* gets one more cheaply. It samples a
# **group** of responses to each prompt, here 8, and measures each against the mean of its group:
#
# $$A_i = R_i - \operatorname{mean}(R_1, \dots, R_8).$$
#
# Every token of response $i$ gets that same advantage, and PPO's clipped loss does the rest. The KL penalty moves from
# the rewards into the loss. A token whose log-ratio is $d$ is charged $c\, (e^{-d} - 1 + d)$, which has the same mean
# as $c\, d$, but is never negative.
#
# GRPO usually also divides $A_i$ by the group's standard deviation. That frees it from the reward's units, but in
# effect multiplies $c$ by each prompt's own deviation, while the frontier has one $c$ for all. So on the graph we leave
# it out.
#
# ### Exercise 3: group advantages (easy, 10 minutes)
#
# A row of `scores` is a group. If `is_scaled`, divide by its `std`, plus 0.0001 in case all its scores are equal.


# %%
def my_group_advantages(scores, is_scaled):  # scores and result: [prompts, group]
    raise NotImplementedError


group_advantages = kit.GROUP_ADVANTAGES.check(my_group_advantages)
group_advantages

# %% [markdown]
# Here is GRPO with one update for each batch. PPO's `ratio` is then exactly 1, so there is nothing to clip, but it
# still carries the gradient.

# %%
reference, c = references[seeds[0]], kl_coefs[0]
network = copy.deepcopy(reference).requires_grad_()
optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
for step in range(16):
    groups = [start for start in starts for _ in range(8)]
    walks = rollout(network, groups, graph.returns_of, max_new_tokens=graph.max_moves, seed=step)
    advantages = group_advantages.function(walks.returns.view(-1, 8), False).flatten()
    walks = walks.with_notes(advantage=advantages).to(network.device)  # each token gets its walk's advantage

    log_probs = network.log_probs(walks)
    ratio = (log_probs - log_probs.detach()).exp()
    d = log_probs - reference.log_probs(walks)
    penalty = c * ((-d).exp() - 1 + d)
    loss = (ratio * (penalty - walks.note("advantage"))).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"It gained {entry(c, point_of(network))['gained']:.0%} of the range.")

# %% [markdown]
# The library's `GRPO` can make several clipped updates from each batch, as PPO does. An online method spends its budget
# a batch at a time, so the budget sets the number of steps. PPO first scores 16 walks to start its critic, and those
# count too.


# %%
class MyGRPO(GRPO):  # with your advantages, once they are right
    group_advantages = staticmethod(group_advantages.function)
    takes_shortcuts = True  # the loss is unchanged, so it may skip the passes that GRPO skips


def online(name, method, settings, kl_coefs):
    rows = []
    for one, reference in references.items():
        for c in kl_coefs:
            stage, reward = f"{name}-{c}-{one}", Counted(graph.returns_of)
            tuned = lesson.train(stage, method, reference, starts, reward, config=settings, kl_coef=c, seed=one)
            rows.append(entry(c, point_of(tuned.model), reward.calls))
    return pd.DataFrame(rows)


steps = math.ceil((config.n_walks - 16) / 240)
ppo = lesson.settings("walks.ppo", lr=3e-3, steps=steps, batch_size=240, minibatch_size=120, epochs=2)
board["ppo"] = online("ppo", PPO, ppo, kl_coefs)

# %%
steps = math.ceil(config.n_walks / 256)
grpo = lesson.settings(
    "walks.grpo", lr=3e-3, steps=steps, batch_size=256, minibatch_size=128, epochs=2, scale_rewards="none"
)
board["grpo"] = online("grpo", MyGRPO, grpo, kl_coefs)

# %% [markdown]
# ## The chart
#
# Each point is one setting: a share kept, an $n$, a β or a $c$. Bars are standard errors over the seeds.
#
# **Predict before you look.** Two of the trained methods have a point on the frontier as their optimum. Which? And
# will both get there on this budget?

# %% alt="Two panels against KL. On the left, the methods' curves crowd along the dashed frontier, and cloning sits at its foot. On the right, PPO and DPO keep near zero gap, GRPO lies lower, and ILQL slopes away." caption="Every method on the graph, with the same reward and the same budget for training. All but cloning climb the frontier, and the magnified gaps on the right tell them apart." tags=["hide-input"]
kit.plot_board(board, frontier.kls, frontier.rewards, "mean return", has_gaps=True)

# %% tags=["hide-input"]
rows = []
for method, policies in board.items():
    gained = ", ".join(f"{share:.0%}" for share in policies.groupby("setting", sort=False).gained.mean())
    for_each_answer = "n" if method == "best_of_n" else 0
    rows.append([kit.NAMES[method], gained, policies.gap.max(), policies.calls.max(), for_each_answer])
table(["Method", "Share of the range gained", "Worst gap", "Reward calls to train", "For each answer"], rows)

# %% [markdown]
# On the left, nearly everything is close to the frontier: with good data, this is an easy task.
#
# - **PPO and DPO** have the frontier as their very optimum, and come close to it. (On a harder graph, DPO stops
#   short of the KL that its $c$ should give.)
# - **Best-of-n** is near it too, with no training. But it pays $n$ samples and $n$ reward calls for every answer.
# - **Filtered cloning** also keeps the best of many samples, but pays for them only once.
# - **ILQL** gives its whole curve from one run, and falls away at a large β.
# - **Cloning** gains nothing, and is left out of the right panel. The frontier is so steep at first that even the
#   little KL of its errors could have bought a good part of the range.
#
# ### Why is GRPO's gap wider than PPO's?
#
# There are two suspects, and both come from where the penalty is.
#
# **Another optimum.** In PPO, a token's return includes the penalties of all the later tokens, so the policy avoids
# states in which it would stray. In GRPO, a token is charged only for the KL in its own state. So GRPO settles at
# $\pi(a \mid s) \propto \pi_{\text{ref}}(a \mid s)\, e^{\frac{7}{8} Q(s, a) / c}$, where $Q$ counts rewards alone. The
# 7/8 is there because a group's mean includes the score itself. We can compute that policy exactly.
#
# **Noise.** Lesson 4's optimum is $\pi^* \propto \pi_{\text{ref}}\, e^{R/c}$. Take logarithms, and you see that there
# the penalised reward $R - c\, \ell$ is the same for every response to a prompt. So with the penalty in the reward, the
# advantages fade away as the policy arrives. GRPO's advantages are of $R$ alone. They never fade, and they keep shaking
# the policy.
#
# We take each away in turn, at the largest $c$. One run has four times the walks in every batch, which breaks the
# budget, but halves the noise. The other has the penalty back in the reward, and still no critic. That is RLOO, which
# also leaves each score out of its own baseline.


# %%
def grpo_policy(q, states=slice(None)):
    share = (grpo.group_size - 1) / grpo.group_size
    return (frontier.reference[states].log() + share * q / c).softmax(1)


c = kl_coefs[0]
exact_q = solver.backup(graph.states, lambda q, states: (grpo_policy(q, states) * q).sum(1)).q
larger = {"batch_size": 4 * grpo.batch_size, "minibatch_size": 4 * (grpo.minibatch_size or grpo.batch_size)}
suspects = {
    "GRPO": board["grpo"].query("setting == @c"),
    "GRPO, with four times the walks": online("larger", MyGRPO, grpo.updated(larger), [c]),
    "GRPO's exact optimum": pd.DataFrame([entry(c, frontier.point(grpo_policy(exact_q)))]),
    "The penalty in the reward (RLOO)": online("rloo", MyGRPO, grpo.updated({"loss_type": "rloo"}), [c]),
    "PPO": board["ppo"].query("setting == @c"),
}
table(
    [f"At c = {c}", "Mean gap", "Over the seeds", "Reward calls"],
    [
        [name, f"{runs.gap.mean():.4f}", ", ".join(map("{:.4f}".format, runs.gap)), runs.calls.max()]
        for name, runs in suspects.items()
    ],
)

# %% [markdown]
# Both are guilty. The third row is the part of GRPO's gap that no amount of training would close. The second shows the
# rest shrinking with the noise. How the gap divides between the two depends on the graph: here most of it is noise.
# With the penalty in the reward, most of the gap is gone on the same budget, so the missing critic was not the cause.
#
# ## Who suffers from poor data?
#
# So far the offline methods had the reference's own walks. Real data comes from someone else. Below, a walker of some
# **skill** makes the same number of walks: each walk's probability is multiplied by $e^{\text{skill} \cdot R}$, so a
# negative skill avoids the goal. To keep the slider quick, tables stand in for the networks. Here ILQL steers a clone
# of the data, as in its paper, while DPO starts from the reference. The online methods make their own data, so they
# would not move.
#
# **Predict.** At a skill of −1, which methods will still beat the random walker, whose return is at the left end of
# the frontier?


# %% alt="Mean return against KL for four offline methods, under the dashed frontier. With poor data, DPO stays nearest to the frontier. ILQL and filtered cloning start far below it, near cloning, and ILQL climbs at a lower KL." caption="The offline methods, on the walks of a walker of the chosen skill. The worse the data, the further below the frontier the methods that clone it begin."
@cache
def offline_board(skill):
    walks = offline.paired_walks(graph, offline.tilted_walker(graph, skill), config.n_walks, config.seed)
    walks = walks.with_scores(walks.returns)
    pairs, shares = comparisons(walks, config.seed), (1, 0.25, 0.05, 0.02, 0.01, 0)  # 0 keeps one walk a start
    tables = {
        "bc": [offline.counted_by_state(graph, walks)],
        "filtered_bc": [offline.counted_by_state(graph, best_for_each_prompt(walks, share)) for share in shares],
        "ilql": offline.steered_tables(graph, walks, ilql.tau, (*betas, 10, 20, 50)),
        "dpo": [offline.dpo_table(graph, pairs, c) for c in kl_coefs],
    }
    return {
        method: pd.DataFrame(entry(index, frontier.point(policy)) for index, policy in enumerate(policies))
        for method, policies in tables.items()
    }


def view_skill(skill):
    return kit.plot_board(offline_board(skill), frontier.kls, frontier.rewards, f"mean return, at skill {skill:g}")


skills = [-2, -1, 0, 1]
Explorer(view_skill, skill=Slider("skill", skills, -1, stored=True))

# %% [markdown]
# The methods end at different KLs, so their best returns cannot be compared as they stand. The table gives each the
# same limit: the KL at which the frontier reaches the best return. Tossing a coin between two policies gets their mean
# reward for at most their mean KL, so a method may also use the line between two of its points. A dash means that no
# setting stays so near the reference.


# %%
def best_within(rows, limit):
    """Return the most reward at a KL of `limit` or less, or NaN if there is no such point."""
    points = list(rows.groupby("setting")[["kl", "reward"]].mean().itertuples())
    near, far = [one for one in points if one.kl <= limit], [one for one in points if one.kl > limit]
    mixed = [np.interp(limit, (a.kl, b.kl), (a.reward, b.reward)) for a in near for b in far]
    return max([one.reward for one in near] + mixed, default=math.nan)


limit = frontier.kls[-1]
reached = {skill: {m: best_within(rows, limit) for m, rows in offline_board(skill).items()} for skill in skills}
table(
    [f"Return within {limit:.1f} nats, at skill", *skills],
    [[kit.NAMES[m], *(f"{reached[skill][m]:.2f}".replace("nan", "–") for skill in skills)] for m in reached[0]],
)

# %% [markdown]
# Cloning is as good as its data. Filtered cloning needs whole good walks, and fails when those are rare: at a skill of
# −1, it beats the random walker only at a KL well past the limit. ILQL lasts longer: as in lesson 2, it can use the
# good moves of bad walks. Its curve doubles back, since a growing β first undoes the data's bad habits, which brings it
# nearer the reference.
#
# DPO has a head start on the worst data, as it never clones them. But it learns only from *differences*. When nearly
# all the walks are bad, or nearly all good, most pairs tie. It is the one method here that an expert's data makes
# worse.
#
# ## The same chart, in English
#
# The task is that of lessons 3 and 4, and the rules are the same. The one reward is the classifier's log-odds, though
# we report P(positive), as they did. The budget is `n_texts` calls. That is far fewer than those lessons had, so expect
# less of ILQL and PPO than you saw there. Every policy samples from the whole vocabulary, and every KL is from the
# pretrained model's whole softmax. All adapters are on the top two blocks. Each method's settings aim at the most
# reward within `kl_limit` nats.
#
# We measure on held-out prompts. Those calls are ours and not the methods', so they are not counted. The offline
# methods share four continuations of each training prompt.

# %%
config = lesson.settings(n_texts=640, n_samples=192, kl_limit=3)
length = config.steering.max_new_tokens
sampling, text_board = Sampling(length, seed=config.seed), {}


def scored_groups(openers, size):
    """Spend the budget on the reference's own texts, `size` for each prompt. Return them, and the calls."""
    prompts = [prompt for prompt in repeat_to(openers, config.n_texts // size) for _ in range(size)]
    texts, reward = TextPolicy(base, sampling).sample(prompts, label="Sampling"), Counted(classifier.log_odds)
    return texts.with_scores(score(reward, base, texts)), reward.calls


def measured(policy, calls, **steering):
    """Return a row for each sample from the held-out prompts, with its KL, and its P(positive) as the reward."""
    samples = policy.sample(repeat_to(HELD_OUT_OPENERS, config.n_samples), max_new_tokens=length, **steering)
    kl = samples.notes["whole_kl"] if steering else with_kl(samples, policy.model, base).notes["kl"]
    written = whole_texts(base, samples)
    rows = pd.DataFrame({"text": written, "kl": kl.sum(1).tolist(), "reward": classifier.probability(written).tolist()})
    return rows.assign(setting=steering.get("beta", 1), calls=calls)


texts, calls = scored_groups(TRAINING_OPENERS, 4)
groups, firsts = texts.returns.view(-1, 4), torch.arange(0, len(texts), 4)
best, worst = texts[firsts + groups.argmax(1)], texts[firsts + groups.argmin(1)]

# %% [markdown]
# Filtered cloning copies the best of each four. Plain cloning, as a control, copies any of them.

# %%
cloning = lesson.settings("cloning", lr=5e-3, steps=12, batch_size=32)
for method, kept, spent in (("bc", texts, 0), ("filtered_bc", best, calls)):
    text_board[method] = measured(lesson.train(method, Cloning, base, kept, config=cloning), spent)

# %% [markdown]
# ILQL learns from all the texts and their scores, and steers with lesson 3's saturating tilt.

# %%
steering = lesson.settings("steering", beta=1.25, tilt="saturating", threshold=3)
steered = lesson.train("ilql", ILQL, base, texts, lr=7e-4, steps=200, td_lambda=0.7, steering=steering)
text_board["ilql"] = measured(steered, calls, beta=steering.beta)

# %% [markdown]
# DPO prefers the best of each four to the worst.

# %% alt="Two noisy panels against training step. On the left, DPO's loss drifts down. On the right, the log-ratios of the chosen and the rejected texts start together at zero and both fall, the rejected much further." caption="DPO on text. Its loss asks only that the chosen texts' log-ratio be above the rejected ones', and not that it be above zero."
with plots.live_curves(lesson.run, loss="DPO's loss", chosen_log_ratio="log-ratio", rejected_log_ratio="log-ratio"):
    tuned = lesson.train("dpo", MyDPO, base, Pairs(best, worst), kl_coef=0.15, lr=3.5e-3, steps=10, batch_size=16)
text_board["dpo"] = measured(tuned, calls)

# %% [markdown]
# The curves are noisy, with only 16 pairs a step. In the right panel, the chosen texts pull ahead of the rejected ones,
# and that is all that the loss asks for. It does not ask that the chosen texts become likelier, and often *both*
# log-ratios fall. The probability that they lose goes to texts outside the data. Lesson 14 shows exactly where.
#
# Now the online methods. GRPO has its usual division by the deviation, so its $c$ is not in the same units as PPO's.

# %%
reward, steps = Counted(classifier.log_odds), math.ceil((config.n_texts - 16) / 48)
tuned = lesson.train(
    "ppo",
    PPO,
    base,
    TRAINING_OPENERS,
    reward,
    kl_coef=0.35,
    lr=3e-3,
    steps=steps,
    batch_size=48,
    minibatch_size=16,
    response_length=(length, length),
)
text_board["ppo"] = measured(tuned, reward.calls)

# %% alt="Two jagged curves against training step. The classifier's mean log-odds and the KL from the reference both drift upward." caption="GRPO on text. The reward rises as the policy moves away from the reference, and small batches make both curves noisy."
reward, steps = Counted(classifier.log_odds), math.ceil(config.n_texts / 40)
with plots.live_curves(lesson.run, reward="mean log-odds", kl="KL from the reference (nats)"):
    policy = lesson.train(
        "grpo",
        MyGRPO,
        base,
        TRAINING_OPENERS,
        reward,
        kl_coef=0.25,
        lr=3e-3,
        steps=steps,
        batch_size=40,
        minibatch_size=None,
        max_new_tokens=length,
    )
text_board["grpo"] = measured(policy, reward.calls)

# %% [markdown]
# Best-of-n spends the same budget, but on the held-out prompts themselves, for $n$ = 2, 4 and 8. When no two rewards
# tie, its KL is $\log n - (n - 1)/n$, whatever the task.
#
# The exact frontier is out of reach here, but we can draw a bound on it. A KL can only shrink when we look at less of a
# text. So to move the share of positive texts from $p$ to $q$ costs at least the KL between two coins with those
# chances.
#
# **Predict.** Will any trained method beat the best of 4?

# %% alt="Mean chance of being positive against KL. A dashed bound rises steeply at the left, with best-of-n's three points nearest to it. The trained methods are single points, lower down or much further right." caption="The same chart for English, with a bound (dashed) in place of the exact frontier. Best-of-n gets more for its KL than any trained method, but pays for every answer."
drawn, spent = scored_groups(HELD_OUT_OPENERS, 8)
pool = pd.DataFrame({"text": whole_texts(base, drawn), "reward": drawn.returns.sigmoid().tolist(), "calls": 0})
text_board["best_of_n"] = pd.concat(
    pool.loc[pool.groupby(pool.index // n).reward.idxmax()].assign(setting=n, kl=math.log(n) - (n - 1) / n)
    for n in (2, 4, 8)
)
print(f"Best-of-8 spent {spent} calls on {len(pool) // 8} answers. The reference scores {pool.reward.mean():.2f}.")

p = pool.reward.mean()
q = np.linspace(p, 1 - 1e-6, 100)
least_kl = q * np.log(q / p) + (1 - q) * np.log((1 - q) / (1 - p))
kit.plot_board(text_board, least_kl, q, "mean P(positive)", line="an upper bound")

# %% [markdown]
# The first column of numbers below is the comparison. A method that went past the limit is read on the line from the
# reference to its point, which understates what it could do there. There is one seed, and the standard errors are over
# the samples alone: a lead of less than three of them means little. Plain cloning learns nothing about the reward, so
# its distance from the reference's score shows how far luck goes.

# %% tags=["hide-input"]
untrained, limit = pool.assign(setting=0, kl=0.0), config.kl_limit
within = {method: best_within(pd.concat([untrained, rows]), limit) for method, rows in text_board.items()}
ends = {method: rows[rows.setting == rows.setting.iloc[-1]] for method, rows in text_board.items()}
rows = []
for method, end in ends.items():
    at_end, for_each_answer = f"{end.reward.mean():.2f} ± {end.reward.sem():.2f}", 8 if method == "best_of_n" else 0
    rows.append([kit.NAMES[method], f"{within[method]:.2f}", at_end, end.kl.mean(), end.calls.max(), for_each_answer])
table(["Method", f"Within {limit:g} nats", "At its point", "KL", "Reward calls to train", "For each answer"], rows)

# %% [markdown]
# Numbers can hide a policy that has collapsed onto a few phrases. So here are each method's first samples, and its
# distinct-2, over the same number of samples in every row.

# %% tags=["hide-input"]
count, rows = min(map(len, ends.values())), []
for method, end in ends.items():
    shown = [f"{one.reward:.2f}  {one.text}".replace("\n", "↵") for one in end[:3].itertuples()]
    rows.append([kit.NAMES[method], distinct2(end.text[:count]), "\n".join(shown)])
table(["Method", "Distinct-2", "Samples, after their P(positive)"], rows)

# %% [markdown]
# **No trained method wins.** Best-of-n gets far more for its KL than any of them, and lies near the bound. But it has
# spent its whole budget on these few answers, while they can go on answering for nothing. Among the trained methods,
# the highest score is a poor guide, since it tends to go to whichever went furthest from the reference. Within the
# limit the order changes, and it is not to be trusted. On so small a budget, a few different training texts can move a
# method's score by 0.1, which is more than its standard error suggests. Try another seed before you pick a winner.
#
# Read the samples too. Many are not about a film at all, and some make no sense. The classifier pays for any pleasant
# words, and no method can be better than its reward.
#
# ## When to choose what
#
# | If you have | Start with | What we saw |
# |---|---|---|
# | A reward, and few answers to give | Best-of-n | The most reward for its KL on text, with nothing to train. It pays for every answer. |
# | Examples that are good already | Cloning | It is as good as its data, and needs no reward |
# | Scored texts, some of them good | Filtered cloning | The simplest way to train. On text it gains, by an amount that varies from run to run. It fails when good texts are rare. |
# | Scored texts that are good only in parts, or a need to change the trade-off later | ILQL | More than filtering from poor data. β moves without retraining. |
# | Comparisons | DPO | Near the graph's frontier, if its pairs really differ |
# | A reward to call, and a KL to respect | PPO | On the graph's frontier, at the KL that its $c$ asks for |
# | A reward to call, and no wish to train a critic | GRPO, or RLOO | GRPO is a little below the graph's frontier. RLOO, with the penalty in the reward, is nearer. |
#
# ## Summary
#
# - A fair comparison gives every method the same start, reward and budget, and reads its reward beside its KL.
# - On the graph, with good data, every method that uses the reward came close to the frontier.
# - GRPO's gap was wider than PPO's because its penalty is in the loss, and not because it has no critic.
# - Poor data hurt filtered cloning more than ILQL, which can use the good moves of bad walks.
# - On text, with a small budget, no trained method was a clear winner. Best-of-n beat them all, but it pays for every
#   answer.
#
# ## How this differs from the papers
#
# - DPO's paper calls the coefficient β. We keep lesson 4's $c$, since β is ILQL's. Its comparisons are made by people,
#   and ours from scores.
# - GRPO's paper averages the loss within each response first, which makes a long response's tokens count for less. We
#   average over all tokens, and weight the KL estimate by the ratio, as Hugging Face's TRL library does by default.
#   Lesson 10 measures what such choices do.
# - The budget suits a laptop, and each method's settings are the best of a few tries. The calls of those tries are in
#   nobody's count. More tuning, or a larger budget, could change the order of the trained methods.
#
# ## References
#
# - Rafailov et al. (2023),
#   [Direct Preference Optimization: Your Language Model is Secretly a Reward Model](https://arxiv.org/abs/2305.18290).
# - Shao et al. (2024),
#   [DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models](https://arxiv.org/abs/2402.03300),
#   for GRPO.
# - Ahmadian et al. (2024), [Back to Basics](https://arxiv.org/abs/2402.14740), for RLOO.
# - Gao, Schulman and Hilton (2022), [Scaling Laws for Reward Model Overoptimization](https://arxiv.org/abs/2210.10760),
#   for best-of-n against RL.
#
# ## What we showed

# %% tags=["hide-input"]
tuned_by_c = [board[method] for method in ("ppo", "dpo", "grpo")]
grpo_gap, larger_gap, _, rloo_gap, _ = (runs.gap.mean() for runs in suspects.values())
lesson.finish(
    metrics={
        **{f"frontier_gap_{method}": rows.gap.max() for method, rows in board.items()},
        "positive_base": p,
        **{f"positive_{method}": end.reward.mean() for method, end in ends.items()},
        **{f"kl_{method}": end.kl.mean() for method, end in ends.items()},
        **{f"positive_at_equal_kl_{method}": value for method, value in within.items()},
    },
    claims={
        "No method on the charts made more reward calls in training than the budget allows": (
            pd.concat(board).calls.max() <= config.n_walks and pd.concat(text_board).calls.max() <= config.n_texts
        ),
        "On the graph, no policy lies above the exact frontier": pd.concat(board).gap.min() > -1e-3,
        "PPO, DPO and GRPO keep their gaps within 5% of the range, and each can gain two thirds of that range": all(
            rows.gap.max() <= 0.05 and rows.gained.max() >= 2 / 3 for rows in tuned_by_c
        ),
        "GRPO's gap shrinks with larger batches, and is more than halved by moving the penalty into the reward": (
            larger_gap < grpo_gap and rloo_gap < grpo_gap / 2
        ),
        "On poor data (skill −1) and within the same KL, ILQL beats filtered cloning by at least a move": (
            reached[-1]["ilql"] >= reached[-1]["filtered_bc"] + 1
        ),
        "On text, within the KL limit, ILQL, PPO, DPO and GRPO each raise P(positive) by 0.15 or more": all(
            within[method] >= p + 0.15 for method in ("ilql", "ppo", "dpo", "grpo")
        ),
        "On text, within the KL limit, best-of-n beats every trained method": (
            max(within, key=within.get) == "best_of_n"
        ),
    },
    policy=policy,
)
