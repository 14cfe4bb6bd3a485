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
# # 2. ILQL: doing better than the data
#
# **Can a model find the shortest paths, if all that it ever sees is aimless wandering?**
#
# Lesson 1 ended on a need: to judge single moves, not whole episodes. *Implicit language Q-learning* (ILQL) does that.
# It is **offline** RL: it learns from a fixed set of episodes, and never tries anything for itself. It is also
# **off-policy**: the policy whose values it learns is not the behaviour policy that made the data. We build it in three
# steps on lesson 1's easy graph, and check each against the exact answer. Then we try it where filtered cloning failed.
#
# By the end you will be able to
#
# - say what an expectile is, and why it can stand in for a maximum;
# - write each term of ILQL's loss;
# - steer a language model with learned values, and say what its two settings, τ and β, each do.
#
# Running it all takes under two minutes and 1 GB; reading, with the exercises, about an hour.
#
# Open it in [Colab](https://colab.research.google.com/github/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/02_ilql.ipynb) or [Kaggle](https://kaggle.com/kernels/welcome?src=https://github.com/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/02_ilql.ipynb).

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" is a larger transformer
seed = 0  # chooses the graph, the walks and the initial weights
num_processes = 1
output_dir = None  # None is a new folder under runs/
resume = None  # True goes on with the latest run of these settings, or loads it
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

lesson = Lesson(
    "02_ilql", kit.PROFILES, profile, seed, num_processes, output_dir, resume, overrides,
    edition=2,
)  # fmt: skip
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
# is a summary of its $Q$s. Their average under the behaviour policy gives that policy's values. Their maximum
# gives the best values.
#
# So why not learn $Q$ with a network and take the maximum? Because a language model has 50,000 actions, and the data
# shows one of them in each state. For the rest, the network's $Q$ is a guess. The maximum picks out the most optimistic
# guess, and the Bellman equations then spread that error to every earlier state. This is called **overestimation**, and
# offline there is no way to try the action and find out.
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


Explorer(view_fixed_point, tau=Slider("τ", [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999], tau, stored=True))

# %% [markdown]
# ### When τ matters
#
# To choose well, we need only the right *order* of a state's $Q$s. On this graph even τ = ½ gets that nearly right. But
# its $Q$ assumes that after one move we go back to walking at random, and that can reverse the order.
#
# In the small graph below, node 1 has a safe road of five moves, and a shortcut of two, by way of node 6. At node 6 the
# random walker arrives half of the time, for a cost of 1. The other half, it falls into a loop, and pays 9. So at τ =
# ½, $V(6) = -5$, and the shortcut's $Q$ is $-6$: worse than the safe road's $-5$. At τ = 0.9 the two outcomes get the
# weights 0.9 and 0.1, so $V(6) = -1.8$, and the shortcut's $Q$ is $-2.8$.

# %%
from course_lib.tasks.walks.graph import graph_from_edges

fork = graph_from_edges([(1, 2), (2, 3), (3, 4), (4, 5), (5, 0), (1, 6), (6, 0), (6, 7), (7, 8), (8, 7)])
from_node_1 = {}
figure, axes = plots.panels(2, width=4.6, height=2.9)
for ax, level in zip(axes, (0.5, 0.9), strict=True):
    q = solver.expectile_values(fork.states, solver.uniform_policy(fork.states), level).q
    greedy, first = solver.greedy_policy(fork.states, q), fork.state_of(1, fork.max_moves)
    from_node_1[level] = float(solver.policy_values(fork.states, greedy).v[first])
    walk_plots.draw_graph(ax, fork, moves=solver.moves_made(fork.states, greedy))
    ax.set_title(f"Highest Q at τ = {level}. From node 1, it pays {-from_node_1[level]:g}.")
figure

# %% [markdown]
# So a high τ pays when a move is good only if the later moves are good too. Why not always take τ = 0.999? The nearer τ
# is to 1, the more the expectile rests on the few highest $Q$s. With learned values, those are often the largest
# errors, and overestimation comes back.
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
# Each sweep makes the values right for one more move before the end, so nine are enough. A little error stays, because
# the data is finite. A good ending raises the value of its state, whichever walk it was found in, and so raises the
# value of every move into that state. That is how values stitch walks together.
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
#                                      └─ two target networks ─▶  Q̄(s, a), the lower of the two
# ```
#
# The table's two updates become two terms of a loss. Two more terms look after the rest.
#
# ### The Q term
#
# $$L_Q = \big(Q(s, a) - r - \gamma V(s')\big)^2$$
#
# $r + \gamma V(s')$ is the **TD target** (TD is for *temporal difference*), and the gap between it and $Q$ is the **TD
# error**. The target takes one real reward, and our own estimate for the rest, which is called **bootstrapping**. The
# alternative is a **Monte Carlo** target: the real return to the end of the episode. That could not stitch, since it
# reports only how this one episode went on.
#
# A target is like a label, so no gradient flows into it. After an episode's last action, $V(s') = 0$.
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
# This is your expectile loss. $Q$ is fitted to $V$, and $V$ to $Q$, so an error could go round that loop and grow. Two
# devices prevent it. $\bar Q$ comes from a **target network**: a copy of each Q head, whose weights move only slowly
# toward the trained ones. And it is the *lower* of the two copies, which works against overestimation.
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
# 3. `move_targets` moves each target network a share `alpha` of the way toward its Q head.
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
# The policy is good well before the values have settled, since it needs only their order. The Q term can fall toward
# zero, because each move has one outcome. The V term cannot: a state has one $V$, and its good and bad moves have
# different $Q$s.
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
# *Top-k* sampling keeps only the k highest logits. Three things to try:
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
    beta=Slider("β", [-5, -1, 0, 0.25, 0.5, 1, 2, 5, 10, 20, 50], config.steering.beta, stored=True),
    temperature=Slider("temperature", [0, 0.25, 0.5, 1, 2, 4], config.steering.temperature, stored=True),
    top_k=Slider("top-k", [1, 2, 3, None], config.steering.top_k),
)

# %% [markdown]
# Temperature only sharpens what the model already prefers. It takes β to bring in the reward. Finally, here is the
# policy as you would use it, with text in and text out, from the five furthest starts that can reach the goal.

# %%
furthest = graph.distances.nan_to_num(posinf=0).argsort(descending=True, stable=True)[:5].tolist()
prompts = [str(node) for node in furthest]
columns = [
    [start + rest for start, rest in zip(prompts, policy.generate(prompts, beta=beta, seed=config.seed), strict=True)]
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
# ## Where ILQL is needed
#
# So far ILQL has only matched lesson 1's filtered cloning, which was simpler. The real test is lesson 1's hard graph,
# where the best walks were never logged. ILQL keeps the settings above. The baseline gets every advantage: we pick its
# filter and its share by the exact solver, try both a table of counts and a transformer, and let it play greedily too,
# always taking its likeliest move.
#
# **Predict.** Few of these walks ever reach the goal. How near the best policy can ILQL come?

# %%
from course_lib.classroom.lessons import lesson1_random_walks as lesson1
from course_lib.methods.cloning import fit_cloning
from course_lib.tasks.walks.language import network_policy

hard_graph = lesson1.HARD_GRAPH
poor_walks, tree = lesson1.wrong_way_walks(hard_graph, 2 * config.n_walks, config.seed), hard_graph.histories
untrained = walk_transformer(hard_graph, config.transformer, config.seed)

counted, counted_greedy = (lesson1.filtered_by_counting(hard_graph, poor_walks, greedy) for greedy in (False, True))
best_filter, best_share = max(counted, key=counted.get)
kept, cloning = lesson1.FILTERS[best_filter](poor_walks, best_share), lesson1.PROFILES[profile].cloning
filtered = network_policy(
    fit_cloning(untrained, kept, cloning, lesson.run, stage="filtered", seed=config.seed), hard_graph
)

stitcher = MyILQL(untrained, poor_walks, config.ilql, seed=config.seed, steering=config.steering).fit(
    lesson.run, "hard"
)
stitched = read_out(stitcher, hard_graph).policy(stitcher.sampling)
walk_plots.plot_policies(hard_graph, {f"Cloning the best {best_share:.0%} {best_filter}": filtered, "ILQL": stitched})

# %%
on_hard_graph = {
    "Filtered cloning, by counts": [max(counted.values()), max(counted_greedy.values())],
    **{
        name: [solver.optimality(tree, one) for one in (moves, solver.greedy_policy(tree, moves))]
        for name, moves in (("Filtered cloning, by a transformer", filtered), ("ILQL", stitched))
    },
}
table(["Optimality", "Sampled", "Greedy"], [(name, *row) for name, row in on_hard_graph.items()])

# %% [markdown]
# Near the goal, both policies are right. Far from it, the filter has few successful walks to copy, and it copies their
# detours too. The greedy table comes closest. We told it that only the node matters, so it does join pieces of the few
# walks that it kept. On text there is no such table, and the transformer's row is the one to expect. ILQL learns from
# every move, even in the walks that failed. That is what it offers over filtering: it can find a best episode that is
# nowhere in its data.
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
#   all the heads, and only the Q heads have a target network.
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
*baselines, (hard_optimality, _) = on_hard_graph.values()
hard_filtered, hard_filtered_greedy = map(max, zip(*baselines, strict=True))
lesson.finish(
    metrics={
        **grades,
        "tabular_optimality": tabular_optimality,
        "random_optimality": random_optimality,
        "hard_optimality": hard_optimality,
        "hard_filtered_optimality": hard_filtered,
        "hard_filtered_optimality_greedy": hard_filtered_greedy,
    },
    claims={
        "From random walks, ILQL reaches an optimality of 0.95 or more": grades["optimality"] >= 0.95,
        "Its values are within 0.3 moves of the exact fixed point": grades["value_error"] <= 0.3,
        "At β = 0 it is as good as its data, to within 0.05": abs(unsteered_optimality - random_optimality) < 0.05,
        "At the fork, τ = 0.9 finds the shortcut and τ = ½ does not": from_node_1[0.9] > from_node_1[0.5],
        "On the hard graph, it beats the best filtered cloning by 0.1 or more": hard_optimality >= hard_filtered + 0.1,
        "It also beats the best one that plays greedily": hard_optimality > hard_filtered_greedy,
    },
    policy=policy,
)
