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
# # 4. PPO: learning from the model's own attempts
#
# **How do you follow the gradient of a reward that has no gradient, without wrecking the model on the way?**
#
# ILQL learned from fixed data, and steered a model of that data. *Proximal policy optimisation* (PPO) is **online**:
# the model writes, its texts are scored, and its weights move. It is also **on-policy**, since it learns only from its
# own recent samples. Its **exploration**, the trying of new things, comes simply from sampling. It is the method behind
# the first chat assistants. We start from a one-line algorithm, and add each part of PPO when we meet the problem that
# it solves.
#
# By the end you will be able to
#
# - train a network with REINFORCE, in a dozen lines of plain PyTorch;
# - derive PPO from it, by way of baselines, advantage estimates, clipping and the KL penalty;
# - say exactly which policy PPO should converge to, and check that it does;
# - read a PPO dashboard, and tell a healthy run from a sick one.
#
# The notebook uses the models of lesson 3. Reading, with the exercises, takes about 90 minutes.

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" needs a GPU
seed = 0
num_processes = 1
output_dir = None  # None is a new folder under runs/
resume = None  # True goes on with the latest run of these settings, or loads it
overrides = {}  # such as {"kl_coef": 0.1} for the text, or {"walks.kl_coef": 2} for the walks
model = None  # a Hub id or a folder; None is the profile's, distilbert/distilgpt2
reward_model = None  # a sentiment classifier; None is the profile's, DistilBERT fine-tuned on SST-2
data = None  # a file, folder or Hub id with a "text" column, whose first words are the prompts
encoding = None  # of your text files, such as "cp1251"; None is UTF-8 or UTF-16

# %% tags=["hide-cell"]
import math
from functools import cache

import matplotlib.pyplot as plt
import torch

from course_lib import Classifier, load_model, rollout
from course_lib.classroom import labs, plots, walk_plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson4_ppo as kit
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Slider, TextBox
from course_lib.methods import PPO, TextPolicy, returns_to_go, score_rewards  # noqa: F401 (for exercise 3)
from course_lib.tasks import sentiment
from course_lib.tasks.walks import random_graph, solver, start_prompts
from course_lib.tasks.walks.frontier import Objective, estimated_gradient, exact_gradient
from course_lib.tasks.walks.language import network_policy, walk_transformer

lesson = Lesson("04_ppo", kit.PROFILES, globals())
config = lesson.config
graph = random_graph(config.seed)

# The second half needs these. Loading them now means that a wrong name shows at once.
training, held_out = sentiment.TRAINING_OPENERS, sentiment.HELD_OUT_OPENERS
if "data" in lesson.tables:
    reviews = sentiment.read_reviews(lesson.tables["data"], config.text_column, 50_000, config.n_samples, config.seed)
    training, held_out = reviews.openers, reviews.held_out_openers
    print(reviews.report)
base = load_model(config.model, config.loading.precision, config.loading.bits)
classifier = Classifier(config.reward_model, config.loading.precision)

# %% [markdown]
# ## REINFORCE: the policy gradient
#
# We want to raise the mean return, $J = \sum_x \pi(x)\, R(x)$. Here $x$ is a whole episode, $R(x)$ is its return, and
# $\pi(x) = \prod_t \pi(a_t \mid s_t)$ is its probability. Write $\nabla$ for the gradient with respect to the weights.
# We cannot differentiate the reward, nor the sampling. But we can differentiate $\pi(x)$:
#
# | Step | Why |
# |---|---|
# | $\nabla J = \sum_x R(x)\, \nabla \pi(x)$ | The return of a given episode does not depend on the weights. |
# | $= \sum_x \pi(x)\, R(x)\, \nabla \log \pi(x)$ | By the chain rule, $\nabla \log \pi = \nabla \pi / \pi$. |
# | $= \mathbb{E}\big[R \; \nabla \log \pi(x)\big]$ | $\mathbb{E}$ is the mean over episodes sampled from $\pi$. |
# | $= \mathbb{E}\big[\sum_t R \; \nabla \log \pi(a_t \mid s_t)\big]$ | The logarithm of a product is a sum. |
#
# This is the **policy gradient**, and estimating it from sampled episodes is **REINFORCE**. It is cloning of the
# model's own samples, with each action *weighted* by its episode's return.

# %% alt="A loop of three boxes: sample walks, score them, and update the policy." caption="REINFORCE. The policy makes its own data, and the return says how hard to imitate each walk." tags=["remove-input"]
plots.diagram("reinforce_loop")

# %% [markdown]
# Here is all of it, on lesson 1's graph. The network starts untrained, and is never shown a walk by anyone else. We
# train it twice: with the return as the weight, and with the return less the batch's mean.
#
# **Predict before you run.** Every return is negative, so the first run pushes down every walk that it samples. Can it
# learn at all?


# %% alt="Two jagged curves of mean return climb over the training steps toward a dashed line, which marks the best policy." caption="REINFORCE on the walks, with each walk weighted by its return, and by its return less the batch's mean. Both learn from their own samples alone."
def reinforce(weigh, steps, lr=1e-2):
    network = walk_transformer(graph, config.transformer, config.seed)
    optimizer = torch.optim.Adam(network.parameters(), lr=lr)
    starts, curve = 3 * start_prompts(graph), []
    for step in range(steps):
        walks = rollout(network, starts, graph.returns_of, max_new_tokens=9, seed=(config.seed, step))
        walks = walks.to(network.device)
        log_probs = walks.at_positions(network.log_probs(walks)).sum(1)  # log π(x) of each walk
        loss = -(weigh(walks.returns) * log_probs).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(walks.returns.mean().item())
    return solver.optimality(graph.histories, network_policy(network, graph)), curve


config = lesson.settings(reinforce_steps=30)
optimality = {}
for name, weigh in {"R": lambda returns: returns, "R − mean": lambda returns: returns - returns.mean()}.items():
    optimality[name], curve = reinforce(weigh, config.reinforce_steps)
    plt.plot(curve, label=f"weight {name}: ends at an optimality of {optimality[name]:.2f}")
plt.axhline(solver.optimal_values(graph.states).v[graph.states.starts].mean(), label="best policy", **plots.EXACT)
plt.gca().set(xlabel="step", ylabel="mean return of the batch")
plt.legend(loc="upper left", bbox_to_anchor=(0, 1.35))
plt.show()

# %% [markdown]
# It can: probabilities add up to 1, so the walks that are pushed down least go up. But that is a small difference
# between large pushes, and on a harder task sampling noise can drown it. The estimate is right on average, but has a
# high *variance*.
#
# ## Baselines: the same gradient, with less noise
#
# Why were we free to subtract the mean? Take any number $b$ that does not depend on the action. In any state,
#
# | Step | Why |
# |---|---|
# | $\mathbb{E}\big[b\, \nabla \log \pi(a \mid s)\big] = b \sum_a \nabla \pi(a \mid s)$ | Again, $\pi\, \nabla \log \pi = \nabla \pi$. |
# | $= b\, \nabla \sum_a \pi(a \mid s)$ | The gradient of a sum is the sum of the gradients. |
# | $= b\, \nabla 1 = 0$ | Probabilities add up to 1, whatever the weights are. |
#
# So subtracting such a number from an action's weight leaves the mean gradient as it was. (The batch's mean nearly
# qualifies, since each walk has little part in it.) There are two better things to subtract.
#
# 1. The rewards *before* an action do not depend on it. Subtracting them turns $R$ into $G_t$, the return from that
#    action on.
# 2. Nor does the value $V(s_t)$, which we subtract as a **baseline**. $G_t - V(s_t)$ is a Monte Carlo estimate of
#    lesson 2's advantage: was this better than we expected?
#
# Two training runs prove little, since luck plays its part in each. But on the graph we know the true gradient. So we
# can measure the error of each estimate, for the random walker.
#
# **Predict before you run.** Which of the two changes helps more?

# %%
walker = solver.uniform_policy(graph.states)
true_gradient = exact_gradient(graph, walker)
true_v = solver.policy_values(graph.states, walker).v
batches = [graph.random_walks(256, seed=index) for index in range(20)]


def values_along(walks, v):
    return walks.at_positions(v[graph.states_in(walks)])


def gradient_error(weigh):
    """Return the mean error, as a multiple of the true gradient's length, and its 95% interval."""
    estimates = [estimated_gradient(graph, walker, walks, weigh(walks)) for walks in batches]
    errors = torch.stack([(estimate - true_gradient).norm() for estimate in estimates]) / true_gradient.norm()
    return float(errors.mean()), float(2 * errors.std() / len(errors) ** 0.5)


weights = {
    "R": lambda walks: walks.returns[:, None] * walks.action_mask,
    "G": lambda walks: returns_to_go(walks.rewards),
    "G − V": lambda walks: returns_to_go(walks.rewards) - values_along(walks, true_v),
}
errors = {name: gradient_error(weigh) for name, weigh in weights.items()}

# %% alt="Three bars of falling height, for the weights R, G and G \u2212 V. Only the last is below a dashed line, which marks an error as large as the gradient." caption="The error of the estimated gradient under each weight, with 95% intervals. Dropping the earlier rewards helps, and subtracting the value helps again." tags=["hide-input"]
plt.bar(errors.keys(), [mean for mean, _ in errors.values()], yerr=[interval for _, interval in errors.values()])
plt.axhline(1, label="an error as large as the gradient", **plots.EXACT)
plt.xlabel("weight of an action")
plt.ylabel("relative error, from 256 walks")
plt.legend()
plt.show()

# %% [markdown]
# ## GAE: how far to trust the values
#
# With plain REINFORCE, even 256 walks give mostly noise. The baseline removes much of it. What is left comes from
# $G_t$, which holds the luck of every later move. As in lesson 2, we could bootstrap: replace the later rewards by $V$,
# and estimate the advantage by this one move's TD error,
#
# $$\delta_t = r_t + \gamma V(s_{t+1}) - V(s_t).$$
#
# That has less variance. But in practice $V$ is learned, and its errors then become a *bias* in the gradient. The model
# that learns $V$ is called the **critic**, the policy is the *actor*, and a method that has both is an
# **actor-critic**. **Generalised advantage estimation** (GAE) trades bias against variance with one number, $\lambda$:
#
# $$
# \begin{aligned}
# A_t &= \delta_t + \gamma\lambda\, A_{t+1} \\
# &= \delta_t + \gamma\lambda\, \delta_{t+1} + (\gamma\lambda)^2\, \delta_{t+2} + \dots
# \end{aligned}
# $$
#
# After the last action, $A$ and $V$ are 0. At $\lambda = 0$ this is $\delta_t$. At $\lambda = \gamma = 1$, each
# $\delta$ adds the $V$ that the next one subtracts, which leaves $G_t - V(s_t)$.
#
# ### Exercise 1: GAE (hard, 20 minutes)
#
# `values[:, t]` is $V$ *before* action `t`. A row may begin with a prompt, and end in padding. There the mask is false,
# `values` holds rubbish, and your result must be 0. Once your function is right, everything below uses it.


# %%
def my_gae(rewards, values, action_mask, gamma, lam):  # the three tensors and the result: [batch, time]
    raise NotImplementedError


gae = kit.GAE.check(my_gae)
gae

# %% [markdown]
# Which λ is best? We measure the gradient's error again, with the exact values and with values that we spoil by noise.

# %% alt="Three curves of error against \u03bb. With exact values, the error is least at small \u03bb. With the noisiest values, it is greatest there, and least near the other end." caption="The error of the gradient under GAE, for three critics. The worse the critic, the larger the best \u03bb."
lams = [0, 0.2, 0.4, 0.6, 0.8, 0.9, 1]
noise = torch.randn(len(true_v), generator=torch.Generator().manual_seed(config.seed))
for spread in (0, 0.3, 1):
    v = true_v + spread * noise
    points = [
        gradient_error(lambda w, v=v, lam=lam: gae.function(w.rewards, values_along(w, v), w.action_mask, 1.0, lam))
        for lam in lams
    ]
    plt.errorbar(
        lams, *zip(*points, strict=True), marker=".", label=f"V off by {spread} moves" if spread else "exact V"
    )
plt.xlabel("λ")
plt.ylabel("relative error, from 256 walks")
plt.ylim(bottom=0)
plt.legend()
plt.show()

# %% [markdown]
# With exact values, a small λ is best. The worse the values, the more λ should lean on real returns. The values of a
# language model's half-written texts are poor, so the usual choice is 0.95. PPO also **whitens** each batch's
# advantages, to mean 0 and deviation 1, so that the size of the reward does not set the size of the step.
#
# ## Clipping: using a batch more than once
#
# Sampling and scoring are expensive, so we would like several updates from each batch. But after the first update, the
# batch comes from an *old* policy. **Importance sampling** corrects for that, by weighting each action with the ratio
#
# $$\rho = \frac{\pi(a \mid s)}{\pi_{\text{old}}(a \mid s)}.$$
#
# We raise the mean of $\rho A$, which is called the **surrogate objective**. Its gradient is the one that we want:
#
# | Step | Why |
# |---|---|
# | $\nabla (\rho A) = A\, \nabla \pi / \pi_{\text{old}}$ | $A$ and $\pi_{\text{old}}$ are fixed numbers. |
# | $= \rho\, A\, \nabla \log \pi$ | $\nabla \pi = \pi\, \nabla \log \pi$. |
# | $= A\, \nabla \log \pi$, at the first update | There $\pi = \pi_{\text{old}}$, so $\rho = 1$. |
#
# The surrogate is a good guide only near the old policy, in what is called a **trust region**. Left alone, the updates
# would go on raising one lucky action's probability. So PPO takes away the gain from moving $\rho$ more than $\epsilon$
# from 1:
#
# $$\min\big(\rho A,\; \operatorname{clip}(\rho,\, 1-\epsilon,\, 1+\epsilon)\, A\big).$$
#
# Make the advantage negative, and see which side goes flat. The other side never does, so a move the wrong way is still
# pushed back.

# %% alt="Two charts against the ratio \u03c1, with a band shaded around 1. For a positive advantage, the objective rises and goes flat at the band's right edge, where its gradient drops to zero." caption="PPO's objective for one action (left), and its gradient (right). Once the ratio leaves the shaded band in the direction that the advantage favours, moving further earns nothing." tags=["hide-input"]
Explorer(
    kit.plot_clipped_objective,
    clip=Slider("clip ε", [0.05, 0.1, 0.2, 0.3, 0.5], 0.2, stored=[0.05, 0.5]),
    advantage=Slider("advantage", [-2.0, -1.0, -0.5, 0.5, 1.0, 2.0], 1.0, stored=[-2.0, -1.0, 2.0]),
)

# %% [markdown]
# ### Exercise 2: the clipped loss (medium, 10 minutes)
#
# Return minus that objective, for each action. `clip` is $\epsilon$.


# %%
def my_policy_loss(log_probs, old_log_probs, advantages, clip):  # the three tensors and the result: [actions]
    raise NotImplementedError


policy_loss = kit.POLICY_LOSS.check(my_policy_loss)
policy_loss

# %% [markdown]
# ## The KL penalty: staying near where we began
#
# Clipping keeps each step small, but many small steps can still reach the reward hacking of lesson 3. So we keep a
# frozen copy of the starting model, the **reference** $\pi_{\text{ref}}$, and charge for straying from it:
#
# $$J = \mathbb{E}[R] - c \cdot \mathrm{KL}(\pi \,\|\, \pi_{\text{ref}}).$$
#
# The **KL coefficient** $c$ (`kl_coef`) is the price of a nat. This objective has a known best policy. For one prompt,
# reweight the reference by the reward, and let $Z$ be the number that makes the result add up to 1:
#
# $$\pi^*(x) = \frac{1}{Z}\, \pi_{\text{ref}}(x)\, e^{R(x)/c}.$$
#
# To see that no policy does better, rewrite $J$:
#
# | Step | Why |
# |---|---|
# | $J = \mathbb{E}\big[R(x) - c \log \pi(x) + c \log \pi_{\text{ref}}(x)\big]$ | The KL is the mean log-ratio of $\pi$'s own samples. |
# | $= \mathbb{E}\big[c \log \big(\pi_{\text{ref}}(x)\, e^{R(x)/c}\big) - c \log \pi(x)\big]$ | $R = c \log e^{R/c}$. |
# | $= \mathbb{E}\big[c \log Z + c \log \pi^*(x) - c \log \pi(x)\big]$ | The inner bracket is $Z\, \pi^*(x)$. |
# | $= c \log Z - c \cdot \mathrm{KL}(\pi \,\Vert\, \pi^*)$ | The last two terms are minus a log-ratio. |
#
# $Z$ does not depend on $\pi$, and a KL is 0 if its two sides are equal, and positive otherwise. So $\pi^*$ is the
# best, and any other policy falls short by $c$ times its KL from $\pi^*$. Lessons 7 and 9 both build on this result.
#
# In English we cannot compute $Z$, which is a sum over all texts. On the graph we can. Our reference is an untrained
# transformer, which walks about at random. As $c$ moves, the optimum traces out the **frontier**: the most return that
# any policy can have for its KL.

# %%
walk_reference = walk_transformer(graph, config.transformer, config.seed)
reference_policy = network_policy(walk_reference, graph)
coefs = [0.05, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 1, 1.25, 1.5, 2, 3, 4, 8, 16, 100]
objectives = {c: Objective(graph, reference_policy, c) for c in coefs}
frontier = [objective.kl_and_return(objective.optimum) for objective in objectives.values()]


# %% alt="A policy drawn on the graph, beside a dashed curve of mean return against KL that rises steeply and then flattens. An orange dot lies on the curve." caption="The exact optimum at the chosen KL coefficient (left), and its place on the frontier (right). The cheaper a nat, the further the optimum strays, and the more return it gets." tags=["hide-input"]
def draw_frontier(ax, objective):
    ax.plot(*zip(*frontier, strict=True), label="exact frontier", **plots.EXACT)
    optimum = objective.kl_and_return(objective.optimum)
    ax.plot(*optimum, "o", color=plots.ORANGE, markersize=10, label=f"optimum at c = {objective.kl_coef:g}")
    ax.set(xlabel="KL from the reference (nats a walk)", ylabel="mean return")
    ax.legend(loc="lower right")


def view_optimum(kl_coef):
    figure, (left, right) = plots.panels(2, width=5.0, height=3.2)
    walk_plots.draw_graph(left, graph, moves=solver.moves_made(graph.histories, objectives[kl_coef].optimum))
    left.set_title("The exact optimum")
    draw_frontier(right, objectives[kl_coef])
    return figure


Explorer(view_optimum, kl_coef=Slider("KL coefficient c", coefs, 2, stored=[0.05, 0.25, 0.5, 1, 4, 16, 100]))

# %% [markdown]
# The penalty needs no new machinery. The KL is the mean of
# $\sum_t \log \frac{\pi(a_t \mid s_t)}{\pi_{\text{ref}}(a_t \mid s_t)}$ over our own samples, so we take $c$ times each
# term off that action's reward.
#
# ### Exercise 3: rewards with the penalty (easy, 10 minutes)
#
# You may use `score_rewards(scores, action_mask)`, which was lesson 3's first exercise.


# %%
def my_kl_rewards(scores, log_probs, reference_log_probs, action_mask, kl_coef):
    # scores: [batch]; the other tensors and the result: [batch, time]
    raise NotImplementedError


kl_rewards = kit.KL_REWARDS.check(my_kl_rewards)
kl_rewards

# %% [markdown]
# ## All of PPO
#
# We have met every part. Together they make one loop, which draws on a policy, a reward, a reference and a critic.

# %% alt="A loop of five stages: sample, score, subtract the KL, estimate advantages, and update. The policy, the reward, the reference and the critic feed the first four in turn. The update repeats." caption="One step of PPO. The first four stages prepare a batch, and the fifth uses it for several updates. Only the policy and the critic, in blue, are trained." tags=["remove-input"]
plots.diagram("ppo_loop")

# %% [markdown]
# The critic is a value head on the policy's hidden states, and learns as we go. Its target is GAE's estimate of the
# return, $\hat G = A_t + V_{\text{old}}(s_t)$, taken before whitening. Its loss is a squared error, which is clipped so
# that nothing is gained by moving $V$ more than $\epsilon_V$ (`value_clip`) in one step:
#
# $$
# \begin{aligned}
# V_{\text{clip}} &= \operatorname{clip}(V,\, V_{\text{old}} - \epsilon_V,\, V_{\text{old}} + \epsilon_V) \\
# L_V &= \tfrac12 \max\big((V - \hat G)^2,\; (V_{\text{clip}} - \hat G)^2\big).
# \end{aligned}
# $$
#
# One turn of this loop is a *step*, and holds several updates. Here it is, as the library runs it.

# %%
show_source(PPO.step, PPO.collect, PPO.with_advantages, PPO.forward)

# %% [markdown]
# Read `step` first. The other three are its parts.
#
# 1. `collect` makes a batch of **rollouts**: the policy writes episodes, and the reward scores them. For each action
#    it notes the policy's log-probability, the reference's, and the critic's value.
# 2. `with_advantages` takes the KL off the rewards, runs GAE, and whitens the result. All these numbers now stay fixed
#    for the rest of the step. They are the "old" ones in the formulas.
# 3. `update(batch)` is one gradient step on a minibatch. It calls `forward`, which computes the log-probabilities and
#    values anew, this time with gradients. So the ratio is 1 in the first update, and moves away in later ones.
# 4. `update` returns the mean of each term. If `target_kl` is set and the policy has moved that far from the one that
#    sampled, the step ends early.
#
# We keep the coefficient fixed, so skip the lines on `kl_control`. An exercise in lesson 5 explains how it can adapt.
# The dict that `step` returns goes into the log, and onto the dashboard.
#
# ## PPO against the exact optimum
#
# A nat costs as much as a move here (`kl_coef=1`). Each batch is used for two epochs of two minibatches, which makes
# four updates. Every few steps we compute the network's exact KL and return, and the share that it has closed of the
# gap in $J$ between the reference and the optimum.
#
# The dashboard shows each batch's score and KL; its **entropy**, the mean of $-\log \pi$ at the policy's own
# tokens; and the **clip fraction**, the share of the actions that had reached the flat part of the objective.
#
# **Predict.** Will PPO end at the shortest paths?


# %% alt="Four curves over training. The score and the KL rise quickly and level off on dashed lines. The entropy drops and levels off. The clip fraction peaks early and fades." caption="The dashboard of a healthy run, on the walks. The dashed lines are the score and the KL of the exact optimum."
class MyPPO(PPO):  # with your functions, once they are right
    kl_rewards = staticmethod(kl_rewards.function)
    gae = staticmethod(gae.function)
    policy_loss = staticmethod(policy_loss.function)


def grade(policy):
    moves = network_policy(policy.model, graph)
    kl, mean_return = objective.kl_and_return(moves)
    return {"exact_kl": kl, "exact_return": mean_return, "exact_gap_closed": objective.gap_closed(moves)}


settings = lesson.settings("walks", kl_coef=1, lr=3e-3, steps=40, batch_size=256, minibatch_size=128, epochs=2)
objective = Objective(graph, reference_policy, settings.kl_coef)
exact = dict(zip(("kl", "reward"), objective.kl_and_return(objective.optimum), strict=True))
with plots.live_curves(lesson.run, exact, **plots.DASHBOARD):
    lesson.train(
        "walks", MyPPO, walk_reference, start_prompts(graph), graph.returns_of, config=settings, evaluate=grade
    )
path = [record for record in lesson.run.log("walks").read() if "exact_kl" in record]
gap_closed = path[-1]["exact_gap_closed"]

# %% alt="Left: a path climbs just under the dashed frontier, and ends on an orange dot. Right: a curve rises from zero to a dashed line at one, and stays there." caption="PPO's exact KL and return as it trains (left), and the share of the gap to the optimum that it has closed (right)." tags=["hide-input"]
figure, (left, right) = plots.panels(2, width=4.6, height=3.1)
left.plot(
    [point["exact_kl"] for point in path], [point["exact_return"] for point in path], ".-", label="PPO's path", zorder=3
)
draw_frontier(left, objective)
right.plot([point["step"] for point in path], [point["exact_gap_closed"] for point in path], ".-")
right.axhline(1, **plots.EXACT)
right.set(xlabel="step", ylabel="share of the gap closed", title=f"At the end: {gap_closed:.4f}")
figure

# %% [markdown]
# PPO stops at the orange point, short of the shortest paths, and that is right: there, a further gain in return would
# cost more in KL than it is worth. Nothing can lie above the dashed line.
#
# That run is also our picture of health. Keep it in mind when there is no exact answer.
#
# | Curve | Healthy | Trouble |
# |---|---|---|
# | Score | rises, then levels off | flat: the learning rate is too low, or `kl_coef` too high |
# | KL | rises with the score, then levels off | climbs on after the score has stopped: reward hacking. This curve is estimated from samples; if it stays below 0, they are not the policy's own |
# | Entropy | sinks, then levels off | falls toward 0: the policy is collapsing onto a few texts |
# | Clip fraction | a few percent, fading with the learning rate | over 30%: the steps are too large, or the epochs too many |
#
# ## Debugging labs
#
# Each red run below is broken in one way, and the grey one beside it is healthy. Find the fault from the curves before
# you open the answer. Training looks for such symptoms too, and warns you when it sees them. Labs 1 and 3 use
# graphs with more edges, so their scores differ from those above.
#
# **Lab 1.** One of these curves is impossible. Which, and what could make it so?

# %% alt="Three charts of a healthy and a broken run. The broken run's score is flat at the bottom, its KL falls far below zero, and its entropy rises." caption="Lab 1: the score, the KL from the reference, and the entropy of two runs."
labs.TOP_K.show(lesson.profile)

# %% [markdown]
# **Lab 2.** This run learns. But look at its last steps, where the learning rate is nearly 0.

# %% alt="Three charts of a healthy and a broken run. Their scores rise alike, and their learning rate falls to zero. The healthy clip fraction fades to zero, and the broken one levels off above it." caption="Lab 2: the score, the clip fraction and the learning rate of two runs."
labs.DROPOUT.show(lesson.profile)

# %% [markdown]
# **Lab 3.** The red run has a friendlier reward: +1 for each move that lands on the goal or next to it. Its score
# climbs well. (The two scores are different rewards, so do not compare their heights.) Would you ship it?

# %% alt="Three charts of a healthy and a broken run. Both scores rise. The healthy walks shorten and all arrive. The broken ones stay long, and many never arrive." caption="Lab 3: the score of two runs, the length of their walks, and how often those arrive."
labs.GAMED_REWARD.show(lesson.profile)

# %% [markdown]
# ## The same code, in English
#
# Now lesson 3's task, with $P(\text{positive})$ as the score. (Nothing forbids the log-odds. But $P$ stops paying once
# a text is clearly positive, which leaves PPO less reason to overdo it.) Two things change.
#
# We train a **LoRA adapter** (*low-rank adaptation*) and not the whole model. Each weight matrix $W$ stays frozen, and
# becomes $W + UD$, where $U$ and $D$ are thin and $U$ starts at zero. That leaves under 1% of the weights to train, and
# the reference comes free: it is the model without the adapter. We adapt only the top two of the six blocks
# (`top_blocks`). Those below need no backward pass, and read each text once for both the policy and the reference.
#
# And we sample from the whole vocabulary at temperature 1, with no top-k. The ratio and the penalty both assume that
# the tokens really came from $\pi$.
#
# The score runs only from 0 to 1 now, so a nat must be far cheaper than on the walks.
#
# **Predict.** By lesson 3's argument, a perfect policy would pay under one nat. How many will PPO pay?

# %% alt="Four noisy curves over training. The score climbs toward one, the KL rises to a peak and falls back to a few nats, the entropy dips and partly recovers, and the clip fraction stays small." caption="The dashboard of PPO on film reviews. The score rises as the policy moves away from the reference."
with plots.live_curves(lesson.run, **plots.DASHBOARD):
    policy = lesson.train(
        "ppo", MyPPO, base, training, classifier.probability, kl_coef=0.02, lr=2e-3, steps=36, epochs=1, top_blocks=2
    )

# %% [markdown]
# The curves are noisier, from batches of 64 texts. Below, both models continue one prompt with the same random numbers.
# Lower the policy's temperature to see what it likes best; the reference stays at temperature 1. In the notebook, also
# try a prompt that has nothing to do with films.
#
# Read the scores too. The classifier was trained to call every sentence either praise or blame, so it has no way to say
# "neither". A plain fact about who made a film can get nearly full marks. The policy is paid as much for such a text,
# or for a stock phrase said twice, as for a good review, and only the KL penalty holds those back.


# %% tags=["hide-input"]
@cache  # the slider moves only the policy's column
def samples_and_scores(sampler, prompt, temperature):
    texts = [prompt + rest for rest in sampler.generate([prompt] * 4, temperature=temperature, seed=config.seed)]
    return [text.replace("\n", "↵") for text in texts], classifier.probability(texts).tolist()


def view_samples(prompt, temperature):
    columns = *samples_and_scores(untrained, prompt, 1), *samples_and_scores(policy, prompt, temperature)
    return table(["Reference, at temperature 1", "Score", "After PPO", "Score"], zip(*columns, strict=True))


untrained = TextPolicy(base, policy.sampling)
Explorer(
    view_samples,
    prompt=TextBox("prompt", held_out[0]),
    temperature=Slider("temperature", [0, 0.4, 0.7, 1, 1.3], 1, stored=[0, 0.7]),
)

# %% [markdown]
# Finally, lesson 3's measures. A policy can learn a trick that suits only the shapes of its training prompts. So we
# also try it on shapes that it has never met, such as forms, letters and chat messages.

# %%
config = lesson.settings(n_samples=256)
trials = {
    "Reference": (untrained, held_out),
    "After PPO": (policy, held_out),
    "After PPO, on unlike prompts": (policy, sentiment.UNLIKE_OPENERS),
}
(before, _), (after, _), (unlike, unlike_texts) = (
    sentiment.measure_reviews(one, base, classifier, sentiment.repeat_to(prompts, config.n_samples))
    for one, prompts in trials.values()
)
table(["", *trials], [(name, before[name], after[name], unlike[name]) for name in after])

# %% tags=["hide-input"]
table(["After PPO, on unlike prompts"], [[text.replace("\n", "↵")] for text in unlike_texts[:8]])

# %% [markdown]
# Does the objective ask for all those nats? No. With so small a $c$, the factor $e^{R/c}$ is huge for a positive text,
# and next to nothing beside it for the rest. So $\pi^*$ is close to lesson 3's ideal policy: the reference with its
# failures thrown away. That one is written token by token like any other, and pays only $-\log P(\text{success})$.

# %%
kl_floor = -math.log(before["positive"])
rows = [
    ("Reference", before["positive"], 0.0),
    ("After PPO", after["positive"], after["kl"]),
    ("The reference without its failures", 1.0, kl_floor),
]
price = lesson.config.ppo.kl_coef
table(["Policy", "Score", "KL (nats)", "J"], [(name, score, kl, score - price * kl) for name, score, kl in rows])

# %% [markdown]
# The last row's KL is a floor: prompts differ in how often they succeed, and that adds a little. Even so, it beats PPO
# on score and on KL at once. So the extra nats are no price of success, but a measure of what PPO has yet to learn. On
# the walks it had ten thousand episodes for under two hundred states, and reached the optimum. Here a small adapter has
# had about two thousand, and almost every state is new to it.
#
# PPO has its own prices. It needs the reward model throughout training, where ILQL needs only scored texts. And $c$ is
# baked into the weights: another trade-off means another run, where ILQL only moves β.
#
# ## Summary
#
# - REINFORCE is cloning of the model's own samples, weighted by their returns. It is right on average, and noisy.
# - A baseline takes noise out and leaves the mean gradient alone. GAE takes out more, at the price of the critic's bias.
# - Clipping lets one batch serve for several updates. The KL penalty keeps many updates from straying too far.
# - The penalised objective has a known best policy. On the walks, PPO finds it.
# - On text, a short run gets most of the reward, also on prompts of new shapes, but pays several times the least KL.
#
# ## How this differs from the papers
#
# - The penalty is that of Ziegler et al., against a fixed reference. The PPO paper's own KL penalty is against the
#   *old* policy, as an alternative to clipping.
# - We train a LoRA adapter, at a far higher learning rate and on far fewer episodes.
#   `overrides = {"tuning": "full", "lr": 2e-5}` trains every weight.
# - On text we make one pass over a batch, in four updates. Four passes are usual, since a large model's samples are
#   expensive.
# - There is no entropy bonus, a reward for staying random. The KL penalty does its work.
# - A text that is cut at the length limit is scored as if it had ended.
#
# ## References
#
# - Schulman et al. (2015),
#   [High-Dimensional Continuous Control Using Generalized Advantage Estimation](https://arxiv.org/abs/1506.02438).
# - Schulman et al. (2017), [Proximal Policy Optimization Algorithms](https://arxiv.org/abs/1707.06347).
# - Ziegler et al. (2019), [Fine-Tuning Language Models from Human Preferences](https://arxiv.org/abs/1909.08593).
# - Hu et al. (2021), [LoRA: Low-Rank Adaptation of Large Language Models](https://arxiv.org/abs/2106.09685).
#
# ## What we showed

# %% tags=["hide-input"]
lesson.finish(
    metrics={
        "reinforce_optimality": optimality["R − mean"],
        "exact_gap_closed": gap_closed,
        **{f"{name}_base": before[name] for name in ("positive", "distinct2", "perplexity")},
        **after,
        **{f"{name}_unlike": unlike[name] for name in ("positive", "kl")},
        "positive_unlike_stderr": unlike["positive_stderr"],
        "kl_floor": kl_floor,
    },
    claims={
        "REINFORCE with a baseline reaches an optimality of 0.95 or more": optimality["R − mean"] >= 0.95,
        "Weighting by G − V in place of R at least halves the error of the gradient": (
            errors["G − V"][0] < errors["R"][0] / 2
        ),
        "On the walks, PPO closes 97% or more of the gap to the exact optimum": gap_closed >= 0.97,
        "On text, PPO raises the mean P(positive) to 0.9 or more": after["positive"] >= 0.9,
        "PPO pays at most 5 nats of KL a text for that": after["kl"] <= 5,
        "Its reviews keep at least 85% of their diversity, by distinct-2": (
            after["distinct2"] >= 0.85 * before["distinct2"]
        ),
        "On prompts of shapes that it never trained on, the mean P(positive) is 0.87 or more": (
            unlike["positive"] >= 0.87
        ),
    },
    policy=policy,
)
