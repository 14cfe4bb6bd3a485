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

# %% tags=["remove-cell"]
import importlib.util
import subprocess
import sys

if not importlib.util.find_spec("course_lib"):  # as on Colab or Kaggle; otherwise this cell does nothing
    package = "git+https://github.com/YOUR_ACCOUNT/rl-workbook"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", package], check=True)

# %% [markdown]
# # 9. Showdown: which method, when?
#
# **Every method buys reward with KL. Which gets the best price, and what does it need for that?**
#
# Papers compare methods by reward alone, or each at its own distance from the reference. On the graph we can do better:
# put them all on one chart, beside the best that is possible. We add the two methods that you are likeliest to meet
# today, DPO and GRPO. Each is a short step from something that you know.
#
# By the end you will be able to
#
# - derive DPO from lesson 4's optimum, and GRPO from PPO;
# - read a chart of reward against KL, and say why a method falls short of the frontier;
# - choose a method from the data, the reward and the time that you have.
#
# Running it all takes about 8 minutes on two cores with bf16 (longer without), and 5 GB, if you have run lessons 3 and
# 4 from this folder. If not, their policies are trained here first. Reading, with the exercises, takes about 90
# minutes.
#
# Open it in [Colab](https://colab.research.google.com/github/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/09_showdown.ipynb) or [Kaggle](https://kaggle.com/kernels/welcome?src=https://github.com/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/09_showdown.ipynb).

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" needs a GPU
seed = 0  # chooses the graph, and the seeds of the runs on it
num_processes = 1
output_dir = None  # None is a new folder under runs/
resume = None  # True goes on with the latest run of these settings, or loads it
overrides = {}  # such as {"walks.n_pairs": 1000}, or {"dpo.kl_coef": 0.1} for the text
model = None  # a Hub id or a folder; None is the profile's, distilbert/distilgpt2
reward_model = None  # a sentiment classifier; None is the profile's, DistilBERT fine-tuned on SST-2

# %%
import math
from functools import cache

import torch

from course_lib.classroom import plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson9_showdown as kit
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Slider
from course_lib.core.judges import Classifier
from course_lib.core.pretrained import load_language_model

lesson = Lesson(
    "09_showdown", kit.PROFILES, profile, seed, num_processes, output_dir, resume, overrides,
    edition=2, model=model, reward_model=reward_model,
)  # fmt: skip
config, walks, run = lesson.config, lesson.config.walks, lesson.run

# The second half needs these. Loading them now means that a wrong name shows at once.
base, classifier = (
    load_language_model(config.model, config.precision),
    Classifier(config.reward_model, config.precision),
)

# %% [markdown]
# ## The rules
#
# Every method starts from the same reference: a transformer that is exactly the random walker. Lesson 4's **frontier**
# gives the most return that a policy can have for its KL from that reference. A policy's **gap** is how far it lies
# below the frontier, at its own KL, as a share of the **range** from the reference's return to the best one. Return and
# KL are both exact. So a point above the frontier could only be a bug.
#
# A method that has a KL coefficient $c$ is run at three: those whose optima gain a half, three quarters and nine tenths
# of the range. Every run is repeated with five seeds.

# %%
from course_lib.tasks.walks.frontier import Frontier, Point
from course_lib.tasks.walks.graph import random_graph
from course_lib.tasks.walks.language import network_policy, random_walker

graph = random_graph(config.seed)
frontier, board = Frontier(graph), kit.Scoreboard()
kl_coefs = [frontier.kl_coef_for(share) for share in walks.targets]
seeds = range(config.seed * walks.n_seeds, (config.seed + 1) * walks.n_seeds)
references = {one: random_walker(graph, walks.transformer, one) for one in seeds}


def enter(method, setting, network, stage, reward_calls):
    """Put a trained network on the scoreboard."""
    point = frontier.point(network_policy(network, graph))
    board.add(method, setting, [point], kit.cost_of(run.directory, stage, reward_calls))


print(f"The range is from {frontier.rewards[0]:.2f} to {frontier.best:.2f}. The coefficients are {kl_coefs}.")

# %% [markdown]
# ## Best-of-n: no training at all
#
# The simplest way to more reward is to sample $n$ responses, score them, and keep the best. It is the baseline that
# every other method should have to beat. Its distribution is known exactly: the best of $n$ is at most $r$ only if all
# of them are, so
#
# $$P(\text{best} \le r) = P(\text{one} \le r)^n.$$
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

# %%
board.clear("best_of_n")
for n in (2, 4, 8, 16, 64):
    board.add("best_of_n", n, [frontier.best_of(n, chances_of_best.function)], kit.Cost("n for each answer", 0))

# %% [markdown]
# ## Three methods that you know
#
# Cloning, filtered cloning and ILQL all get the same walks of the reference. As in lesson 1, the filter keeps the best
# walks *from each start*. One ILQL run gives a whole curve, by moving β.

# %%
from course_lib.methods.cloning import fit_cloning
from course_lib.methods.ilql import ILQL
from course_lib.policies.steering import Steering
from course_lib.tasks.selecting import best_for_each_prompt, labelled_pairs
from course_lib.tasks.walks import offline
from course_lib.tasks.walks.offline import read_out

board.clear("bc", "filtered_bc", "ilql")
for one, reference in references.items():
    data = offline.paired_walks(graph, frontier.reference, walks.n_walks, one)
    for share in (1, *walks.kept_shares):
        stage = f"clone-{share:g}-{one}"
        clone = fit_cloning(reference, best_for_each_prompt(data, share), walks.cloning, run, stage=stage, seed=one)
        enter("bc" if share == 1 else "filtered_bc", share, clone, stage, 0 if share == 1 else len(data))

    readout = read_out(ILQL(reference, data, walks.ilql, seed=one).fit(run, f"ilql-{one}"), graph)
    cost = kit.cost_of(run.directory, f"ilql-{one}", len(data))
    for beta in walks.betas:
        board.add("ilql", beta, [frontier.point(readout.policy(Steering(beta=beta)))], cost)

# %% [markdown]
# ## DPO: the policy is its own reward model
#
# RLHF fitted a reward model to comparisons, and then ran PPO on it. *Direct preference optimisation* does both in one
# supervised step. Lesson 4 gave the best policy for a reward $R$:
#
# $$\pi^*(x) = \frac{1}{Z}\, \pi_{\text{ref}}(x)\, e^{R(x)/c},$$
#
# where $Z$ makes the probabilities sum to 1, and depends only on the prompt. Now read that backward, as the reward for
# which a policy is the best:
#
# $$R(x) = c \log \frac{\pi^*(x)}{\pi_{\text{ref}}(x)} + c \log Z.$$
#
# We cannot compute $Z$. But lesson 5's Bradley-Terry model needs only the *difference* between the rewards of two
# responses to one prompt, and there $Z$ cancels. So write $\ell(x) = \log \pi(x) - \log \pi_{\text{ref}}(x)$ for a
# whole response's log-ratio. Then $c\, \ell(x)$ is the policy's **implicit reward**, and we fit the comparisons with
# it:
#
# $$L = -\log \sigma\Big(c\, \big(\ell(\text{chosen}) - \ell(\text{rejected})\big)\Big).$$
#
# We make each comparison from two walks with the same start, and choose the first with chance $\sigma(R_1 - R_2)$. With
# such labels, and enough of them, the least loss is at $\pi^*$.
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
# That promise holds for a perfect fit. A network that is unsure which walks are better may stop short of the KL that
# its $c$ should give. So we make one trial run, a little below the middle coefficient, and find the $c$ whose optimum
# has the trial's KL. All three coefficients are then multiplied by the ratio of the two. The default graph is easy, and
# the ratio is about 1. On a hard one it can be a half.

# %%
from course_lib.methods.dpo import DPO


class MyDPO(DPO):  # with your loss, once it is right
    loss = staticmethod(dpo_loss.function)


def pairs_for(one):
    return labelled_pairs(offline.paired_walks(graph, frontier.reference, 2 * walks.n_pairs, one), one)


def correction(trial, kl_coef):
    """The factor by which a method's coefficients must change, if it is to reach the KLs of their optima."""
    acted_like = frontier.kl_coef_at(frontier.point(network_policy(trial.model, graph)).kl)
    print(f"At c = {kl_coef:.2f}, the trial went as far as the optimum for c = {acted_like:.2f}.")
    return max(round(kl_coef / acted_like, 1), 0.1)


tried = kl_coefs[len(kl_coefs) // 2] / 1.5
trial = MyDPO(references[seeds[0]], pairs_for(seeds.stop), walks.dpo.updated({"kl_coef": tried})).fit(run, "trial")
factor = correction(trial, tried)

board.clear("dpo")
for one, reference in references.items():
    pairs = pairs_for(one)
    for c in kl_coefs:
        stage, settings = f"dpo-{c:g}-{one}", walks.dpo.updated({"kl_coef": factor * c})
        policy = MyDPO(reference, pairs, settings, seed=one).fit(run, stage)
        enter("dpo", c, policy.model, stage, 2 * len(pairs))
show_source(DPO.forward)

# %% [markdown]
# ## GRPO: PPO without the critic
#
# PPO needs its critic mainly as a baseline. *Group relative policy optimisation* gets one more cheaply. It samples a
# **group** of $n$ responses to each prompt, here 8, and measures each against the mean of its group:
#
# $$A_i = R_i - \operatorname{mean}(R_1, \dots, R_n).$$
#
# Every token of response $i$ gets that same advantage, and PPO's clipped loss does the rest. The KL penalty moves from
# the rewards into the loss, and that changes what is optimised. In PPO, a token's return includes the penalties of all
# the later tokens, so the policy avoids states in which it would stray. In GRPO, a token is charged only for the KL in
# its own state. So GRPO's optimum is near lesson 4's, but not the same. (The GRPO project computes it.)
#
# The mean also includes $R_i$ itself. Writing it out gives
# $A_i = \frac{n-1}{n} \big(R_i - \text{the mean of the others}\big)$, so the policy gradient is $(n-1)/n$ of its true
# size, and the penalty counts for more. So GRPO too gets a trial run, to correct its coefficients.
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

# %%
from course_lib.methods.grpo import GRPO
from course_lib.methods.ppo import PPO
from course_lib.tasks.walks.frontier import start_prompts


class MyGRPO(GRPO):  # with your advantages, once they are right
    group_advantages = staticmethod(group_advantages.function)


starts = start_prompts(graph)
trial = MyGRPO(references[seeds[0]], starts, graph.returns_of, walks.grpo, kl_coef=tried).fit(run, "trial-2")
online = {"ppo": (PPO, 1), "grpo": (MyGRPO, correction(trial, tried))}

board.clear("ppo", "grpo")
for one, reference in references.items():
    for c in kl_coefs:
        for method, (learner, factor) in online.items():
            stage, settings = f"{method}-{factor * c:g}-{one}", getattr(walks, method).updated({"kl_coef": factor * c})
            policy = learner(reference, starts, graph.returns_of, settings, seed=one).fit(run, stage)
            enter(method, c, policy.model, stage, settings.steps * settings.batch_size)
show_source(GRPO.step, GRPO.forward)

# %% [markdown]
# Compare this `step` with PPO's in lesson 4:
#
# 1. It takes fewer prompts, and repeats each `group_size` times. The rollout is the same one, with no critic.
# 2. `view` lays the scores out with a group in each row. That is all it takes to get the advantages: there is no GAE.
#    An episode has one advantage, and `with_notes` gives it to each of its actions.
# 3. The updates are PPO's, without the value loss and with the KL term.
#
# `tied_share` is the share of groups whose scores were all equal. Their advantages are 0, so their reward teaches
# nothing. With no KL term either, they need no pass at all, and nor does the reference. And with one update a step
# (`is_on_policy`), the old log-probabilities are simply the new ones, detached.
#
# `kl_estimate` is $e^{-d} - 1 + d$, for a token whose log-ratio is $d$. It has the same mean as $d$, but is never
# negative.
#
# ## The chart
#
# Each point is labelled with its setting, and the dashed line is the frontier. Plain cloning is the grey square. Bars
# are 95% intervals over the seeds.
# The table counts each method's *reward calls*: the episodes that had to be scored.
#
# **Predict before you look.** Two of the seven have a point on the frontier as their optimum. Which? And where will
# best-of-n be, which learns nothing?

# %%
kit.plot_walks(frontier, board)

# %%
gaps = {method: board.gaps(method, frontier) for method in board.points}
gained = {
    method: ", ".join(f"{(point.reward - frontier.rewards[0]) / frontier.range:.0%}" for point in board.means(method))
    for method in board.points
}
board.table(**{"Share of the range gained": gained, "Worst gap": {m: max(values) for m, values in gaps.items()}})

# %% [markdown]
# In the small charts, nearly everything is close to the frontier: with plenty of good data, this is an easy task. The
# right panel magnifies the gaps.
#
# - **PPO and DPO** have the frontier as their very optimum, and reach it, so their points nearly coincide. We gave DPO
#   three times the reward calls, since a comparison says less than a score.
# - **GRPO** has another optimum, a little below the frontier, because a token is not charged for the KL of the tokens
#   after it.
# - **Best-of-n** is very near, with no training. But it pays $n$ samples and $n$ reward calls for every answer, for
#   ever.
# - **Filtered cloning** trains on the best of many samples, so it pays for them only once. It does well because each
#   start has hundreds of walks to choose from.
# - **ILQL** gives its whole curve from one run. At a large β it follows the errors in its values, and falls away.
# - **Cloning** has the worst gap, off the right panel's scale, with almost no KL. The frontier is so steep at first
#   that even the KL of sampling noise could have bought a tenth of the range.
#
# ## Who suffers from poor data?
#
# So far the offline methods had the reference's own walks. Real data comes from someone else. Below, a walker of some
# **skill** makes it: each walk's probability is multiplied by $e^{\text{skill} \cdot R}$, so a negative skill avoids
# the goal. To keep the slider quick, tables stand in for the networks. The online methods make their own data, so they
# would not move.
#
# **Predict.** At a skill of −1, which methods will still beat the random walker, whose return is at the left end of
# the frontier?


# %%
@cache
def offline_board(skill):
    walker, points = offline.tilted_walker(graph, skill), kit.Scoreboard()
    data = offline.paired_walks(graph, walker, walks.n_walks, config.seed)
    shares = (*walks.kept_shares, 0.02, 0.01, 0)  # at 0, it keeps one walk from each start
    tables = {
        "bc": [offline.counted_by_state(graph, data)],
        "filtered_bc": [offline.counted_by_state(graph, best_for_each_prompt(data, share)) for share in shares],
        "ilql": offline.steered_tables(graph, data, walks.ilql.tau, (*walks.betas, 10, 20, 50)),
        "dpo": [offline.dpo_table(graph, labelled_pairs(data, config.seed), c) for c in kl_coefs],
    }
    for method, policies in tables.items():
        for index, policy in enumerate(policies):
            points.add(method, index, [frontier.point(policy)])
    return points


def view_skill(skill):
    figure, (ax,) = plots.panels(1, width=7.5, height=3.8)
    kit.draw_frontier(ax, frontier, offline_board(skill))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    ax.set_title(f"Data from a walker of skill {skill:g}")
    return figure


skills = [-2, -1, -0.5, 0, 0.5, 1]
for skill in skills:
    offline_board(skill)
Explorer(view_skill, skill=Slider("skill", skills, -1, stored=True))

# %% [markdown]
# The methods end at different KLs, so their best returns cannot be compared as they stand. The table gives each the
# same budget: the KL at which the frontier reaches the best return. It shows the most that each gets within that
# budget, over all its settings. A dash means that no setting stays so near the reference.

# %%
budget = float(frontier.kls[-1])
reached = {skill: {m: offline_board(skill).best_within(m, budget) for m in offline_board(0).points} for skill in skills}
table(
    [f"Return within {budget:.1f} nats, at skill", *map("{:g}".format, skills)],
    [[kit.STYLES[method][0], *(reached[skill][method] or "–" for skill in skills)] for method in reached[0]],
)

# %% [markdown]
# At a skill of −1, only DPO and ILQL beat the random walker within the budget, and neither comes near the best.
#
# Cloning is as good as its data. Filtered cloning needs whole good walks. When those are rare it must keep very few,
# and it then copies their accidents, which costs much KL. ILQL lasts longer, since it stitches good moves from bad
# walks, but it cannot take a move that it never saw. Its curve doubles back: as β grows, it first undoes the data's bad
# habits, which brings it nearer the reference.
#
# DPO does best on the worst data, because it starts from the reference and not from the data. But it learns only from
# *differences*. When nearly all the walks are bad, or nearly all good, most pairs tie and it moves little. It is the
# one method here that an expert's data makes worse.
#
# ## The same chart, in English
#
# The task is that of lessons 3 and 4, and their two policies are reused if you have trained them. Every policy samples
# from the whole vocabulary, ILQL's too, and every KL is measured from the pretrained model.
#
# Cloning, filtered cloning and DPO get 1,024 of the model's own continuations. The filter keeps the best fifth for each
# prompt, and DPO takes them in pairs. ILQL has lesson 3's episodes. All of those are scored by the classifier's
# log-odds, while PPO and GRPO are paid P(positive). All adapters are on the top two blocks. There is one seed, and the
# intervals are over the samples.

# %%
from course_lib.core.chat import continuations, whole_texts
from course_lib.methods.evaluation import distinct2
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.tasks.judging import judge
from course_lib.tasks.sentiment import HELD_OUT_OPENERS, TRAINING_OPENERS, log_odds_of, own_samples, repeat_to

sampling, text_board, written = Sampling(config.steering.max_new_tokens, seed=config.seed), kit.Scoreboard(), {}
prompts = repeat_to(HELD_OUT_OPENERS, config.n_samples)
twice = [prompt for prompt in repeat_to(TRAINING_OPENERS, config.n_texts // 2) for _ in range(2)]
texts = own_samples(base, twice, sampling)
texts = texts.with_scores(log_odds_of(base, texts, classifier))


def enter_text(method, setting, episodes, kl, cost):
    """Put samples on the scoreboard, each with its KL and P(positive), and keep them for reading."""
    positive = classifier.probability(whole_texts(base, episodes))
    text_board.add(method, setting, list(map(Point, kl.tolist(), positive.tolist())), cost)
    written[method, setting] = episodes


def enter_tuned(method, setting, tuned, cost):
    judged = judge(tuned, base, prompts, {}, max_new_tokens=sampling.max_new_tokens)
    enter_text(method, setting, judged.episodes, judged.scores["kl"], cost)


text_board.clear("bc", "filtered_bc")
for method, data, calls in (
    ("bc", texts, 0),
    ("filtered_bc", best_for_each_prompt(texts, config.kept_share), len(texts)),
):
    clone = fit_cloning(base, data, config.cloning, run, stage=method, seed=config.seed)
    enter_tuned(method, 0, TextPolicy(clone, sampling), kit.cost_of(run.directory, method, calls))

# %%
with plots.live_curves(run, loss="DPO's loss", chosen_log_ratio="log-ratio", rejected_log_ratio="log-ratio"):
    pairs = labelled_pairs(texts, config.seed)
    policy = MyDPO(base, pairs, config.dpo, seed=config.seed, sampling=sampling).fit(run)
text_board.clear("dpo")
enter_tuned("dpo", 0, policy, kit.cost_of(run.directory, "dpo", len(texts)))

# %% [markdown]
# The loss is noisy, with only 16 pairs a step. The right panel shows the learning: the implicit reward of the chosen
# texts pulls a little ahead of that of the rejected ones. But *both* log-ratios fall. DPO's loss sees only the gap
# between them, and the probability that they lose goes to texts outside the data. So keep an eye on samples too.
#
# PPO and ILQL come from lessons 4 and 3. PPO's KL will be the budget at which we compare all the methods. ILQL gives a
# curve, by moving β.

# %%
from course_lib import load_policy

text_board.clear("ppo", "ilql", "best_of_n")
earlier = kit.earlier_runs(config, run)
print("Reused:", " and ".join(earlier) or "nothing")

if "ppo" in earlier:
    tuned = load_policy(earlier["ppo"])
else:
    tuned = PPO(base, TRAINING_OPENERS, classifier.probability, config.ppo, seed=config.seed).fit(run)
calls = config.ppo.steps * config.ppo.batch_size
enter_tuned("ppo", 0, tuned, kit.cost_of(earlier.get("ppo", run.directory), "ppo", calls))
text_budget = text_board.means("ppo")[0].kl

if "ilql" in earlier:
    steered = load_policy(earlier["ilql"])
else:
    data = own_samples(base, repeat_to(TRAINING_OPENERS, config.n_episodes), config.steering)
    data = data.with_scores(log_odds_of(base, data, classifier))
    steered = ILQL(base, data, config.ilql, seed=config.seed, steering=config.steering).fit(run)
cost = kit.cost_of(earlier.get("ilql", run.directory), "ilql", config.n_episodes)
for beta in (config.steering.beta / 2, config.steering.beta):
    samples = steered.sample(prompts, beta=beta, top_k=None, label=f"Sampling at β = {beta:g}")
    enter_text("ilql", beta, samples, samples.notes["whole_kl"].sum(1), cost)

# %% [markdown]
# Last is GRPO, this time with its usual division by the deviation. Where a run happens to stop says little about a
# method. So we keep every step's checkpoint, and judge three: the last within PPO's KL, the next, and the final one.

# %%
settings = config.grpo.updated({"log_every": 1, "checkpoint_every": 1, "keep_checkpoints": config.grpo.steps})


def grpo_at(step=None):
    return MyGRPO(base, TRAINING_OPENERS, classifier.probability, settings, seed=config.seed).fit(
        run, "grpo-text", step
    )


with plots.live_curves(run, reward="mean score", kl="KL from the reference (nats)"):
    policy = grpo_at()

# A step's record is of the samples that it drew, and so of the checkpoint before it.
within = max(record["step"] - 1 for record in run.log("grpo-text").read() if record["kl"] <= text_budget)
text_board.clear("grpo")
for step in sorted({max(within, 1), within + 1, settings.steps}):
    enter_tuned(
        "grpo", step, grpo_at(step), kit.cost_of(run.directory, "grpo-text", settings.steps * settings.batch_size)
    )

# %% [markdown]
# Best-of-n needs only samples of the reference. When no two rewards tie, its KL is $\log n - (n - 1)/n$, whatever the
# task. The exact frontier is out of reach here, but we can draw a bound on it. A KL can only shrink when we look at
# less of a text. So to move the share of positive texts from $p$ to $q$ costs at least the KL between two coins with
# those chances. In the chart, the labels are $n$, β, and GRPO's step.

# %%
eightfold = [prompt for prompt in prompts[: max(len(prompts) // 3, 2)] for _ in range(8)]
drawn = TextPolicy(base, sampling).sample(eightfold, label="Sampling")
positive = classifier.probability(whole_texts(base, drawn), "Scoring")
for n in (2, 4, 8):
    best = positive.view(-1, n).amax(1).tolist()
    points = [Point(math.log(n) - (n - 1) / n, value) for value in best]
    text_board.add("best_of_n", n, points, kit.Cost("n for each answer", 0))
    written["best_of_n", n] = drawn[n * torch.arange(len(best)) + positive.view(-1, n).argmax(1)]
positive_base = float(positive.mean())
kit.plot_text(text_board, positive_base)

# %%
ends = {method: text_board.means(method)[-1] for method in text_board.points}
at_budget = {method: text_board.best_within(method, text_budget, [Point(0, positive_base)]) for method in ends}
text_board.table(
    **{
        f"P(positive) within {text_budget:.1f} nats": at_budget,
        "At its last point": {method: end.reward for method, end in ends.items()},
        "KL there": {method: end.kl for method, end in ends.items()},
    }
)

# %% [markdown]
# The first column is the fair comparison. It reads each curve at PPO's KL, or at its end if it stops short of that.
#
# Numbers can hide a policy that has collapsed onto a few phrases. So here are samples from each method's point nearest
# that KL, and from GRPO's last. Distinct-2 is over the same number of samples in every row.

# %%
nearest = [
    (
        m,
        min(
            zip(text_board.means(m), text_board.points[m], strict=True), key=lambda pair: abs(pair[0].kl - text_budget)
        ),
    )
    for m in ends
]
rows = []
for method, (point, setting) in [*nearest, ("grpo", (ends["grpo"], settings.steps))]:
    some = written[method, setting][: min(map(len, written.values()))]
    shown = "\n".join(text.replace("\n", "↵") for text in whole_texts(base, some[:2]))
    rows.append((kit.STYLES[method][0], point.kl, distinct2(continuations(base, some)), shown))
table(["Method", "KL", "Distinct-2", "Samples"], rows)

# %% [markdown]
# Cloning stays at the reference, and every other trained method is well short of the bound. Best-of-n gets the most for
# its KL, because it sees how each text ends before it chooses. A trained policy has to learn to foresee that, and in so
# short a run it also changes much that it need not.
#
# At equal KL the trained methods are closer than their last points suggest. Near 2 nats, filtered cloning, DPO, ILQL
# and GRPO cannot be told apart. At PPO's KL, PPO leads, with ILQL close behind, though ILQL had the most reward calls.
# GRPO gets to that KL in a handful of steps, and so from the fewest. Left running, it goes on moving away after the
# reward has stopped rising, and its samples become stock praise. A likely cause is the division by the deviation, which
# magnifies the tiny differences within a group that is already all positive.
#
# ## When to choose what
#
# | If you have | Start with | What we saw |
# |---|---|---|
# | A reward, and time to spare for each answer | Best-of-n | The most reward for its KL on text, with nothing to train |
# | Examples that are good already | Cloning | It is as good as its data, and needs no reward |
# | Scored texts, some of them good | Filtered cloning | Simple, and on text as good as DPO |
# | Scored texts that are good only in parts, or a need to change the trade-off later | ILQL | On the graph, more than filtering from poor data. On text, close to PPO. β moves without retraining. |
# | Comparisons | DPO | On the graph's frontier if its pairs really differ, and the least harmed by very bad data |
# | A reward to call, and a KL to respect | PPO | On the graph's frontier, with no tuning of $c$. On text, a high reward for a few nats. |
# | A reward to call, and no wish to train a critic | GRPO | On text, somewhat behind PPO at equal KL, from far fewer reward calls. Stop it in time. |
#
# ## How this differs from the papers
#
# - DPO's paper calls the coefficient β. We keep lesson 4's $c$, since β is ILQL's. Its comparisons are made by people,
#   whose choices need not follow the Bradley-Terry model, as ours do.
# - GRPO's paper averages the loss within each response first, which makes a long response's tokens count for less. We
#   average over all tokens, and weight the KL estimate by the ratio, as Hugging Face's TRL library does by default. The
#   tests check both losses against TRL's, and lesson 10 measures what such choices do.
# - Each method has a budget that suits a laptop, and was tuned about equally little. On text, a different budget could
#   change the order of the trained methods.
#
# ## References
#
# - Rafailov et al. (2023),
#   [Direct Preference Optimization: Your Language Model is Secretly a Reward Model](https://arxiv.org/abs/2305.18290).
# - Shao et al. (2024),
# [DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models](https://arxiv.org/abs/2402.03300),
# for GRPO.
# - Gao, Schulman and Hilton (2022), [Scaling Laws for Reward Model Overoptimization](https://arxiv.org/abs/2210.10760),
#   for best-of-n against RL.
#
# ## What we showed

# %%
ilql_return, filtered_return = (reached[-1][method] or -10 for method in ("ilql", "filtered_bc"))
lesson.finish(
    metrics={
        **{f"frontier_gap_{method}": max(values) for method, values in gaps.items()},
        "positive_base": positive_base,
        **{f"positive_{method}": end.reward for method, end in ends.items()},
        **{f"kl_{method}": end.kl for method, end in ends.items()},
        **{f"positive_at_equal_kl_{method}": reward for method, reward in at_budget.items()},
    },
    claims={
        "No point lies above the exact frontier": min(map(min, gaps.values())) > -1e-3,
        "PPO, DPO and GRPO stay within 0.05 of it": max(gaps["ppo"] + gaps["dpo"] + gaps["grpo"]) <= 0.05,
        "At a skill of −1 and equal KL, ILQL gains a move on filtered cloning": ilql_return >= filtered_return + 1,
        "On text, within PPO's KL, ILQL, PPO, DPO and GRPO each gain 0.15 or more": all(
            at_budget[method] >= positive_base + 0.15 for method in ("ilql", "ppo", "dpo", "grpo")
        ),
    },
    policy=policy,
)
