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
# # 2. ILQL: doing better than the data
#
# **Can a model find the shortest paths, if all that it ever sees is aimless wandering?**
#
# Lesson 1 ended on a need: to judge single moves, not whole episodes. *Implicit language Q-learning* (ILQL) does that.
# It is **offline** RL: it learns from a fixed set of episodes, and never tries anything for itself. We build it in
# three steps, and check each against the exact answer.
#
# By the end you will be able to
#
# - say what an expectile is, and why it can stand in for a maximum;
# - write each term of ILQL's loss;
# - steer a language model with learned values, and say what its two dials, τ and β, each do.
#
# Running it all takes about a minute and 1 GB; reading, with the exercises, about an hour.

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" is a larger transformer
seed = 0  # chooses the graph, the walks and the initial weights
num_processes = 1
output_dir = None  # None is a folder under runs/, named after the settings
resume = True  # False trains again, even if this run exists
overrides = {}  # any setting, such as {"tau": 0.7}

# %%
import matplotlib.pyplot as plt
import torch

from course_lib.classroom import labs, plots, walk_plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson2_ilql as kit
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Slider
from course_lib.tasks.walks import solver
from course_lib.tasks.walks.graph import random_graph

lesson = Lesson("02_ilql", kit.PROFILES, profile, seed, num_processes, output_dir, resume, overrides)
config = lesson.config
tau, gamma = config.ilql.tau, config.ilql.gamma

graph = random_graph(config.seed)  # the graph and the walks of lesson 1
walks = graph.random_walks(config.n_walks, config.seed)
states = graph.states
random_policy = solver.uniform_policy(states)

# %% [markdown]
# ## Step 1: a maximum that stays inside the data
#
# Recall the Bellman equations. $Q(s,a) = r + \gamma V(s')$ is the value of an action, and the value $V(s)$ of a state
# is a summary of its $Q$s. Their average gives the values of whoever made the data. Their maximum gives the best
# values.
#
# So why not learn $Q$ with a network and take the maximum? Because a language model has 50,000 actions, and the data
# shows one of them in each state. For the rest, the network's $Q$ is a guess. The maximum picks out the most optimistic
# guess, and the Bellman equations then spread that error to every earlier state.
#
# We want something like a maximum, but over only the actions that the data took. Fitting a number $V$ to some $Q$s by
# squared error gives their mean. Now make the error lopsided:
#
# $$L_\tau(u) = \begin{cases} \tau\, u^2 & \text{if } u > 0 \\ (1-\tau)\, u^2 & \text{otherwise} \end{cases}
# \qquad\qquad u = Q - V.$$
#
# With $\tau$ above ½, being too low costs more than being too high. The best fit is called the **τ-expectile**.

# %%
example_q = torch.tensor([-9.0, -8.0, -7.0, -2.0])  # three poor moves and a good one
taus, gaps = torch.linspace(0.5, 0.999, 100), torch.linspace(-2, 2, 101)

figure, (left, right) = plots.panels(2, width=4.2)
for level in (0.5, 0.7, 0.9):
    left.plot(gaps, torch.where(gaps > 0, level, 1 - level) * gaps**2, label=f"τ = {level}")
left.set(xlabel="u = Q − V", ylabel="loss")
left.legend()
right.plot(taus, [solver.expectile(example_q, torch.ones(4), float(level)) for level in taus])
right.hlines(example_q, 0.5, 1, label="the four Qs", **plots.EXACT)
right.set(xlabel="τ", ylabel="the V of least loss")
right.legend(loc=(0.03, 0.7))
figure

# %% [markdown]
# As τ goes from ½ to 1, the expectile climbs from the mean to the maximum. It is found by plain regression on the
# data's own actions, so no other action is ever asked about. That is the "implicit" in the method's name.
#
# ### Exercise 1: the expectile loss (easy, 5 minutes)
#
# This loss trains $V$ alone, so no gradient may reach `q`. Once it is right, the transformer below is trained with it.


# %%
def my_expectile_loss(q, v, tau):  # q, v and result: [actions]
    raise NotImplementedError


expectile_loss = kit.EXPECTILE_LOSS.check(my_expectile_loss)
expectile_loss

# %% [markdown]
# Give lesson 1's solver the expectile as its summary, and it returns the **exact fixed point**: the values at which
# this method would come to rest, given endless data. Move τ, and watch them go from the random walker's values toward
# the best ones.

# %%
random_v = solver.policy_values(states, random_policy, gamma).v[states.starts]
best_v = solver.optimal_values(states, gamma).v[states.starts]


def view_fixed_point(tau):
    v = solver.expectile_values(states, random_policy, tau, gamma).v[states.starts]
    return walk_plots.plot_fixed_point(graph, tau, v, random_v, best_v)


Explorer(view_fixed_point, tau=Slider("τ", [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999], tau))

# %% [markdown]
# Why not always take τ = 0.999? The nearer τ is to 1, the more the expectile rests on the few highest $Q$s, and with
# learned values those are often the luckiest errors. Nor do we need to: choosing well only takes the right *order* of
# moves, and that is usually right well before the values are the best ones.
#
# ## Step 2: learning the values in a table
#
# The solver knew the graph. **Implicit Q-learning** knows only the data: a list of states, actions, rewards and next
# states. Each *sweep* through the data makes two updates: $Q$ from $V$, then $V$ from $Q$.

# %%
from course_lib.tasks.walks.offline import tabular_iql

show_source(tabular_iql)

# %% [markdown]
# **Predict before you run.** The values start at 0. How many sweeps will it take until they stop changing?

# %%
exact = solver.expectile_values(states, random_policy, tau, gamma)
visited = graph.states_in(walks)
sweeps = tabular_iql(graph, walks, tau, gamma)
errors = [float((values.v - exact.v)[visited].abs().mean()) for values in sweeps]
tabular_optimality = solver.optimality(states, solver.greedy_policy(states, sweeps[-1].q))

plt.plot(range(1, len(errors) + 1), errors, marker="o")
plt.xlabel("sweep")
plt.ylabel("mean error of V (moves)")
plt.ylim(bottom=0)
print(f"Last error: {errors[-1]:.2f} moves. Optimality of taking the move of highest Q: {tabular_optimality:.3f}.")

# %% [markdown]
# Each sweep carries news of the end one move further back, so nine are enough. A little error stays, because the data
# is finite. And the policy is already far better than anything in lesson 1. A good ending raises the value of its
# state, whichever walk it was found in, and so of every move into that state. That is stitching.
#
# ## Step 3: a transformer in place of the table
#
# A table needs a row for every state, and no text is ever seen twice. So ILQL reads the values off a language model's
# hidden state, with small networks called **heads**:
#
# ```
#                                      ┌─ language-model head ─▶  π(a | s) for every token
# tokens so far ─▶ transformer ─▶ h ───┼─ V head ──────────────▶  V(s)
#                  (the "trunk")       ├─ two Q heads ─────────▶  Q(s, a) for every token
#                                      └─ their target copies ─▶  Q̄(s, a), the lower of the two
# ```
#
# The table's two updates become two terms of a loss. Two more terms look after the rest.
#
# ### The Q term
#
# $$L_Q = \big(Q(s, a) - r - \gamma V(s')\big)^2$$
#
# $r + \gamma V(s')$ is a target, like a label: no gradient flows into it. After an episode's last action, $V(s') = 0$.
#
# ### Exercise 2: the targets of Q (medium, 15 minutes)
#
# The actions of all the episodes in a batch come as one flat list, in order. `v[i]` is the value *before* action `i`,
# and `is_last[i]` says that action `i` ends its episode. Mind the shift: being one place off is the classic bug of this
# method, and a quiet one, since the policy may still look good.


# %%
def my_q_targets(rewards, v, is_last, gamma):  # rewards, v, is_last and result: [actions]
    raise NotImplementedError


q_targets = kit.Q_TARGETS.check(my_q_targets)
q_targets

# %% [markdown]
# ### The V term
#
# $$L_V = L_\tau\big(\bar Q(s, a) - V(s)\big)$$
#
# This is your expectile loss. $Q$ chases $V$ and $V$ chases $Q$, so an error could go round and grow. Two habits calm
# that. $\bar Q$ comes from **target copies** of the Q heads, whose weights move only slowly toward the trained ones.
# And it is the *lower* of the two copies, because a high expectile would otherwise feed on their upward errors.
#
# ### The conservative term
#
# $$L_{\text{CQL}} = -\log \operatorname{softmax}\big(Q(s, \cdot)\big)_a$$
#
# Training never asks about unseen actions, but sampling will. This term, from *conservative Q-learning*, pushes their
# $Q$ down, and that of the data's action up. It also bends the values away from the truth, so its weight is small.
#
# ### The language-model term
#
# $$L_{\text{LM}} = -\log \pi(a \mid s)$$
#
# This is lesson 1's cloning loss. It keeps $\pi$ a model of the data. Here are all four terms, as the library trains
# them. Its setting `awac_scale` is the weight of this last one.

# %%
from course_lib.methods.ilql import ILQL

show_source(ILQL.forward, ILQL.step)

# %% [markdown]
# `forward` is the loss of one batch. (Its `td_lambda` is 0 in this lesson. Above 0, targets look further ahead than one
# move.) `step` is the training loop's body, and is called with the numbers 1, 2, and so on. It does three things:
#
# 1. `next_batch` takes the next few walks from the fixed data. Nothing is ever sampled from the model, which is what
#    makes ILQL an *offline* method. (The first line matters only in lesson 3, where the network under the heads is
#    frozen, and its states are computed once.)
# 2. `update` calls `forward`, averages the loss over the batch's actions, computes the gradient, and lets the optimiser
#    move the weights. In plain PyTorch that is `loss.mean().backward()` and `optimizer.step()`.
# 3. `move_targets` moves each target copy a share `alpha` of the way toward its Q head.
#
# Every method in this workbook is such a pair of `step` and `forward`.

# %% [markdown]
# ### From values to a policy
#
# The **advantage** $A(s, a) = \bar Q(s, a) - V(s)$ says how much better an action is than we expected of its state.
# ILQL samples from the language model, tilted by the advantage:
#
# $$\pi_\beta(a \mid s) \;\propto\; \exp\!\Big(\frac{\log \pi(a \mid s) + \beta\, A(s, a)}{T}\Big),$$
#
# where $T$ is the sampling temperature (1 changes nothing), and β is the strength of the steering. At $\beta = 0$ this
# is the clone of lesson 1. As β grows, the best move takes over. β plays no part in training, so one trained model
# gives a whole family of policies.
#
# ### Exercise 3: steering (easy, 5 minutes)
#
# Return $\pi_\beta$ for each row, from the language model's logits.


# %%
def my_steered_probabilities(logits, advantage, beta, temperature):  # logits, advantage and result: [rows, vocabulary]
    raise NotImplementedError


kit.STEERED_PROBABILITIES.check(my_steered_probabilities)

# %% [markdown]
# ## The run
#
# **Predict.** Which will be right first, the policy or the values? And will the losses fall to zero?

# %%
from course_lib.tasks.walks.language import walk_transformer
from course_lib.tasks.walks.offline import learned_values, read_out, value_error


class MyILQL(ILQL):  # with your functions, once they are right
    q_targets = staticmethod(q_targets.function)
    expectile_loss = staticmethod(expectile_loss.function)


def grade(policy):
    steered = read_out(policy, graph).policy(policy.sampling)
    return {
        "optimality": solver.optimality(graph.histories, steered),
        "value_error": value_error(policy, graph, walks, exact),
    }


with plots.live_curves(
    lesson.run,
    {"optimality": 1, "value_error": 0},
    q_loss="Q term",
    v_loss="V term",
    optimality=f"optimality at β = {config.steering.beta:g}",
    value_error="mean error of V (moves)",
):
    policy = MyILQL(
        walk_transformer(graph, config.transformer, config.seed),
        walks,
        config.ilql,
        seed=config.seed,
        steering=config.steering,
        evaluate=grade,
    ).fit(lesson.run)
grades = grade(policy)
print(f"Optimality: {grades['optimality']:.3f}. Error of V: {grades['value_error']:.2f} moves.")

# %% [markdown]
# The policy is good long before the values are, since it needs only their order. The Q term can fall toward zero,
# because each move has one outcome. The V term cannot: one $V$ must answer for a state's good and bad moves alike.
#
# So in RL a loss says little about success, and a good policy does not prove the code right. Here we can check the
# values themselves.

# %%
readout = read_out(policy, graph)
walk_plots.plot_values(
    graph, {"Learned V": readout.v[graph.histories.starts], "Exact fixed point": exact.v[states.starts]}
)

# %% [markdown]
# That compares the starts. The next figure has a dot for every state in the data.

# %%
figure, (ax,) = plots.panels(1, width=3.8, height=3.5)
ax.plot(exact.v[visited], learned_values(policy, walks), ".", alpha=0.15, markersize=4)
ax.axline((-1, -1), slope=1, label="no error", **plots.EXACT)
ax.set(xlabel="exact V", ylabel="learned V")
ax.legend()
figure

# %% [markdown]
# A column of dots is one node with one number of moves left, reached by many different walks. The network has to find
# out for itself that only the node and the moves left matter.
#
# ## Steering by hand
#
# *Top-k* sampling keeps only the k highest scores. Three things to try:
#
# 1. Raise β from 0. Then make it negative.
# 2. At β = 0, lower the temperature. Does a more confident walker do any better?
# 3. At a small β, set top-k to 1.


# %%
def view_policy(beta, temperature, top_k):
    steering = policy.sampling.updated({"beta": beta, "temperature": temperature, "top_k": top_k})
    policies = {"The data": random_policy, f"ILQL at β = {beta:g}": readout.policy(steering)}
    return walk_plots.plot_policies(graph, policies)


Explorer(
    view_policy,
    beta=Slider("β", [-5, -1, 0, 0.25, 0.5, 1, 2, 5, 10, 20, 50], config.steering.beta),
    temperature=Slider("temperature", [0, 0.25, 0.5, 1, 2, 4], config.steering.temperature),
    top_k=Slider("top-k", [1, 2, 3, None], config.steering.top_k),
)

# %% [markdown]
# Temperature only sharpens what the model already prefers. It takes β to bring in the reward. Finally, here is the
# policy as you would use it, with text in and text out, from the five furthest starts that can reach the goal.

# %%
furthest = graph.distances.nan_to_num(posinf=0).argsort(descending=True, stable=True)[:5].tolist()
prompts = [str(node) for node in furthest]
columns = [
    [start + rest for start, rest in zip(prompts, policy.generate(prompts, beta=beta), strict=True)]
    for beta in (0, config.steering.beta)
]
table(
    ["β = 0", f"β = {config.steering.beta:g}", "Fewest moves"],
    zip(*columns, graph.distances[furthest].int().tolist(), strict=True),
)

# %% [markdown]
# On the graph, more β does no harm: every walk is a fine sentence, and the values are nearly exact. Neither holds in
# English. Lesson 3 runs this same code on a pretrained model, and finds the price.
#
# ## Debugging lab
#
# The red run below has a bug in its V term, and the grey one is healthy. Its policy ends up fairly good. What is the
# lowest that a true value on this graph can be, and what could push V below that?

# %%
labs.LATE_VALUE.show(profile)

# %% [markdown]
# ## How this differs from the paper
#
# - The paper trains separate transformers for the language model, the values and their targets. Here one trunk carries
#   all the heads, and only the heads have target copies.
# - Our heads work in standardised units (shifted and scaled to the data's returns), so that one learning rate suits
#   rewards of any size.
# - The walks are not among the paper's tasks, which include Wordle and dialogue.
#
# ## References
#
# - Kostrikov, Nair and Levine (2021),
#   [Offline Reinforcement Learning with Implicit Q-Learning](https://arxiv.org/abs/2110.06169).
# - Snell et al. (2022),
#   [Offline RL for Natural Language Generation with Implicit Language Q Learning](https://arxiv.org/abs/2206.11871).
# - Kumar et al. (2020), [Conservative Q-Learning for Offline Reinforcement Learning](https://arxiv.org/abs/2006.04779).
#
# ## What we showed

# %%
random_optimality = solver.optimality(states, random_policy)
unsteered_optimality = solver.optimality(graph.histories, readout.policy(policy.sampling.updated({"beta": 0})))
lesson.finish(
    metrics={**grades, "tabular_optimality": tabular_optimality, "random_optimality": random_optimality},
    claims={
        "From random walks, ILQL reaches an optimality of 0.95 or more": grades["optimality"] >= 0.95,
        "Its values are within 0.3 moves of the exact fixed point": grades["value_error"] <= 0.3,
        "At β = 0 it is as good as its data, to within 0.05": abs(unsteered_optimality - random_optimality) < 0.05,
    },
    policy=policy,
)
