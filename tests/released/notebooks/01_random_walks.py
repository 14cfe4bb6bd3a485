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
# # 1. Random walks: writing as a series of decisions
#
# **If a model learns by copying its data, can it ever be better than its data?**
#
# A language model writes one token at a time, and each token narrows what the text can become. That makes writing a
# *decision process*, the subject of reinforcement learning (RL). In English we can never know the best next token. So
# we begin with a language small enough that we can: walks on a graph of 20 nodes.
#
# By the end you will be able to
#
# - describe text generation in terms of states, actions, rewards and a policy;
# - compute exactly how good a policy is, and how good the best one would be;
# - train a transformer to imitate data, and say why imitation falls short, even of the best examples only.
#
# You need some PyTorch, and no RL. Running it all takes under a minute and 1 GB; reading, with the exercises, about
# 45 minutes.

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" is a larger transformer
seed = 0  # chooses the graph, the walks and the initial weights
num_processes = 1
output_dir = None  # None is a folder under runs/, named after the settings
resume = True  # False trains again, even if this run exists
overrides = {}  # any setting, such as {"steps": 1000}

# %%
import matplotlib.pyplot as plt
from course_lib.classroom.exercises import random_walks as exercises

from course_lib.classroom import labs, plots, profiles, walk_plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Slider
from course_lib.tasks.walks import solver

lesson = Lesson("01_random_walks", profiles.RANDOM_WALKS, profile, seed, num_processes, output_dir, resume, overrides)
config = lesson.config

# %% [markdown]
# ## A language of twenty words
#
# Start at any node and follow the arrows. The aim is to reach node 0, the **goal**, in as few moves as you can. A walk
# stops at the goal, or after nine moves. Each column of the picture is one move further from the goal than the column
# to its right.

# %%
from course_lib.tasks.walks.graph import best_episodes, random_graph

graph = random_graph(config.seed)
print("Nodes that cannot reach the goal at all:", graph.distances.isinf().nonzero()[:, 0].tolist() or "none")
walk_plots.plot_graph(graph)

# %% [markdown]
# Our data comes from a walker with no sense of direction, who takes each way out of a node with equal chance. Write
# down the nodes of a walk and you have a sentence. The nodes are its words, the edges are its grammar, and the goal is
# its full stop.
#
# Every move costs 1, and a ninth move that misses the goal costs 2. RL speaks of **rewards**, so a cost of 1 is a
# reward of −1. The sum of a walk's rewards is its **return**.

# %%
from course_lib.tasks.walks.language import sentences

walks = graph.random_walks(config.n_walks, config.seed)
print(f"{len(walks)} walks, of which {walks.ended.float().mean():.0%} reach the goal.")
table(["Walk", "Return"], zip(sentences(walks[:8]), walks.returns.int().tolist(), strict=False))

# %% [markdown]
# ## Writing as a decision process
#
# | RL says | On the graph | In text |
# |---|---|---|
# | **state** $s$ | the walk so far | the prompt and the text so far |
# | **action** $a$ | the next node | the next token |
# | **policy** $\pi(a \mid s)$ | the chance of each move | the model's next-token probabilities |
# | **reward** $r$ | −1 a move | often 0 until the end, then a score |
# | **episode** | one walk | one prompt and its response |
#
# The whole workbook stores episodes in one way. **Position $t$ holds the state after token $t$, and its action is token
# $t+1$.** Short episodes are padded to fit a batch, and a mask says which positions are real actions.

# %%
row = int((walks.lengths - 4).abs().argmin())  # a short walk, so that there is padding to see
lines = {
    "token": walks.tokens[row, :-1],
    "action": walks.tokens[row, 1:],
    "action mask": walks.action_mask[row],
    "reward": walks.rewards[row],
}
table(["position", *range(walks.rewards.shape[1])], [[name, *line.int().tolist()] for name, line in lines.items()])

# %% [markdown]
# Notice that the padding is 0, just like the goal. Pretrained models often pad with their end-of-text token in the same
# way. Only the mask tells the two apart, so it is made from lengths and never by looking for the padding token.
#
# ### Exercise 1: the return from here on (easy, 5 minutes)
#
# An action can change only what comes after it. So we judge it by the rewards from its own position to the end:
# $G_t = r_t + r_{t+1} + \dots$ Write that for a batch. Rewards of `[[-1, -1, -2]]` give `[[-4, -3, -2]]`.
#
# Run the cell to have your answer checked. The notebook runs to the end whether or not you try the exercises.


# %%
def my_returns_to_go(rewards):  # rewards and result: [batch, time]
    raise NotImplementedError


exercises.RETURNS_TO_GO.check(my_returns_to_go)

# %% [markdown]
# ## The exact answer
#
# The **value** $V(s)$ of a state is the return still to come, on average, if we follow the policy from there. The
# **action value** $Q(s, a)$ is the same, if we first take the action $a$. Each gives the other. With $s'$ for the state
# that $a$ leads to,
#
# $$Q(s, a) = r + \gamma\, V(s') \qquad\qquad V(s) = \sum_a \pi(a \mid s)\, Q(s, a).$$
#
# These are the *Bellman equations*. The **discount** $\gamma$ can make later rewards count for less; we leave it at 1.
#
# What can still happen on the graph depends only on the node and the moves left, so there are few states that matter.
# When a walk is over, $V = 0$. That gives $Q$ and $V$ with one move left, which gives them with two moves left, and so
# on back to the start. This is the solver's own code:

# %%
show_source(solver.backup, solver.policy_values)

# %% [markdown]
# The `summary` turns a state's $Q$s into its $V$, and it alone says whose values these are. Average a state's $Q$s
# under a policy, and you get that policy's values. Take their maximum, and you get $V^*$, the values of the best
# possible policy.
#
# ### Exercise 2: the best move (easy, 5 minutes)
#
# Write the summary that gives $V^*$. Only moves along an edge are `legal`; the other entries of `q` mean nothing.


# %%
def my_best_value(q, legal):  # q, legal: [states, moves]; result: [states]
    raise NotImplementedError


best_value = exercises.BEST_VALUE.check(my_best_value)
best_value

# %% [markdown]
# The next cell uses your function if it is right, and the library's if not.

# %%
states = graph.states
random_policy = solver.uniform_policy(states)
random_values = solver.policy_values(states, random_policy)
best_values = solver.backup(states, lambda q, rows: best_value.function(q, states.legal[rows]))

walk_plots.plot_values(
    graph,
    {"V of the random walker": random_values.v[states.starts], "V* of the best policy": best_values.v[states.starts]},
)

# %% [markdown]
# On the right, a node's value is minus its distance from the goal. On the left, most nodes are darker: the random
# walker dawdles, and sometimes never arrives.
#
# We can now grade any policy with one number. A walk's *cost* is minus its return. One that never arrives costs 10, so
# let
#
# $$\text{optimality} = \frac{10 - \text{mean cost}}{10 - \text{least possible mean cost}},$$
#
# with the means taken over all starting nodes. It is 1 for the best policy, and 0 for one that never arrives. In
# pictures of a policy, an arrow's weight is the chance of that move. Blue moves lead toward the goal, and orange ones
# do not.

# %%
best_policy = solver.greedy_policy(states, best_values.q)
random_optimality = solver.optimality(states, random_policy)
walk_plots.plot_policies(graph, {"Random walker": random_policy, "Best policy": best_policy})

# %% [markdown]
# The solver was given the graph. A language model is given only sentences. What can it make of them?
#
# ## Imitation
#
# **Behavioral cloning** raises the probability of whatever the data did. Its loss for one action is
#
# $$-\log \pi(a \mid s).$$
#
# With natural logarithms, its unit is the *nat*. You may know it as next-token prediction: pretraining and supervised
# fine-tuning are both behavioral cloning. Rewards play no part in it.
#
# ### Exercise 3: the cloning loss (medium, 10 minutes)
#
# Write it without `cross_entropy`. Once it is right, the transformer below is trained with your function.


# %%
def my_cloning_loss(logits, actions):  # logits: [actions, vocabulary]; actions and result: [actions]
    raise NotImplementedError


cloning_loss = exercises.CLONING_LOSS.check(my_cloning_loss)
cloning_loss

# %% [markdown]
# All the lessons share one training loop. A method gives it just this: a loss for each action of a batch. (Ignore the
# `with` line. It does nothing until lesson 4 brings in adapters.)

# %%
from course_lib.methods.cloning import CloningLearner, fit_cloning

show_source(CloningLearner.forward)

# %% [markdown]
# Our model is a tiny GPT-2 with the nodes as its vocabulary. Moves along missing edges are masked out, so it need not
# learn the grammar, only what to choose. It reads the whole walk so far, and there are few enough possible walks that
# we can run it on every one. Its optimality is therefore exact, with no sampling.
#
# **Predict before you run.** Will the trained transformer be worse than the random walker, as good, or better?

# %%
from course_lib.tasks.walks.language import network_policy, walk_transformer


def grade(model):
    return {"optimality": solver.optimality(graph.histories, network_policy(model, graph))}


untrained = walk_transformer(graph, config.transformer, config.seed)
walkers_loss = float(graph.edges[walks.previous].sum(1).log().mean())  # the log of the number of ways out
exact = {"loss": walkers_loss, "optimality": random_optimality}

with plots.live_curves(lesson.run, exact, loss="loss (nats a move)", optimality="optimality"):
    clone = fit_cloning(
        untrained, walks, config.cloning, lesson.run, seed=config.seed, loss=cloning_loss.function, evaluate=grade
    )
bc_optimality = grade(clone)["optimality"]
print(f"Optimality of the random walker: {random_optimality:.3f}. Of its clone: {bc_optimality:.3f}.")

# %% [markdown]
# The dashed lines are the random walker's own loss and optimality. An untrained model chooses about evenly among the
# legal moves, so it starts out on both. The loss then creeps lower only because the model learns some of the walker's
# coin tosses by heart. However long we train, it stays as lost as its teacher.
#
# ## Imitating only the best
#
# The obvious remedy is to keep the episodes of highest return and clone those. This is **filtered cloning**, and it is
# widely used on language models. Look first at what the filter keeps.

# %%
kept = best_episodes(walks, config.best_share)
distances = graph.distances.clamp(max=graph.max_moves + 1).long()
counts = [distances[some.tokens[:, 0]].bincount(minlength=graph.max_moves + 2) for some in (walks, kept)]
present = counts[0].nonzero()[:, 0]
names = [str(distance) if distance <= graph.max_moves else "too far" for distance in present.tolist()]

plt.bar(names, counts[0][present], color=plots.GREY, label="all walks")
plt.bar(names, counts[1][present], label=f"the best {config.best_share:.0%}")
plt.xlabel("distance from the start to the goal")
plt.ylabel("walks")
plt.legend()
plt.show()
# %% [markdown]
# The "best" walks are mostly those that began near the goal. A return mixes the quality of the moves with the luck of
# the prompt, and the filter cannot tell which is which.
#
# **Predict.** How will a clone of these walks do from the far side of the graph?

# %%
with plots.live_curves(lesson.run, loss="loss (nats a move)", optimality="optimality"):
    filtered = fit_cloning(
        untrained,
        kept,
        config.cloning,
        lesson.run,
        stage="filtered",
        seed=config.seed,
        loss=cloning_loss.function,
        evaluate=grade,
    )
filtered_optimality = grade(filtered)["optimality"]
walk_plots.plot_policies(
    graph,
    {
        "Clone of all walks": network_policy(clone, graph),
        f"Clone of the best {config.best_share:.0%}": network_policy(filtered, graph),
    },
)

# %% [markdown]
# The loss falls, and the policy does improve. Next to the goal it is sure and right. But further out it has seen
# nothing, and guesses.
#
# Perhaps we kept the wrong share? To try them all quickly, we replace the transformer by counting: at each node, make
# each move as often as the kept walks did. Move the slider, and watch where the orange goes.

# %%
shares = [0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0]
counted = {share: solver.counted_policy(graph, best_episodes(walks, share)) for share in shares}
by_share = {share: solver.optimality(states, policy) for share, policy in counted.items()}


def view_filter(share):
    figure, (left, right) = plots.panels(2, width=5.0, height=3.2)
    walk_plots.draw_graph(left, graph, moves=solver.moves_made(states, counted[share]))
    left.set_title(f"Imitating the best {share:.0%}: optimality {by_share[share]:.3f}")
    right.plot(shares, list(by_share.values()), marker=".")
    right.plot(share, by_share[share], "o", color=plots.ORANGE, markersize=9)
    right.axhline(1, label="best policy", **plots.EXACT)
    right.set(xlabel="share of the walks kept", ylabel="optimality", ylim=(0, 1.05))
    right.legend(loc="lower right")
    return figure


Explorer(view_filter, share=Slider("share kept", shares, 0.2))

# %% [markdown]
# Keep few walks, and the far nodes go unseen. Keep many, and their detours are copied along with their good moves. A
# share in between can come close on so small a graph, but which one depends on the graph (try another `seed`), and it
# took the exact solver to find it. It also throws most of the data away, though even a poor walk shows where its moves
# lead.
#
# ## What imitation cannot do
#
# Here is the trouble at its smallest. The data is two walks, which cross at node 4. One starts close and ends badly;
# the other starts further off and ends well.

# %%
from itertools import pairwise

from course_lib.tasks.walks.graph import graph_from_edges

two_walks = [[1, 4, 5, 6, 0], [2, 3, 4, 0]]
crossing = graph_from_edges([move for walk in two_walks for move in pairwise(walk)])
imitation = solver.counted_policy(crossing, crossing.episodes(two_walks))
stitched = solver.greedy_policy(crossing.states, solver.optimal_values(crossing.states).q)
walk_plots.plot_policies(crossing, {"Imitating both walks": imitation, "Best policy": stitched})

# %% [markdown]
# The best walk from node 1 is `1 4 0`, and nobody ever took it. A filter must keep or drop each walk whole: drop the
# first and node 1 is unknown, keep it and its detour comes too. Yet both halves of the best walk are in the data.
#
# To **stitch** them together we must judge single moves, not whole episodes. That is just what $Q$ does. Lesson 2
# learns $Q$ from these same aimless walks.
#
# ## Debugging lab
#
# RL code seldom crashes when it is wrong, so you must learn to read its curves. The red run below clones the same
# walker as the grey one, on a graph with more edges than ours, but there is a bug in how its data was prepared. Its
# loss looks fine. What is the bug?

# %%
labs.MASKED_EOS.show(profile)

# %% [markdown]
# ## How this differs from the paper
#
# The task comes from the Decision Transformer paper, whose model is conditioned on the return. Here the model only
# imitates, illegal moves are masked, and policies are graded exactly.
#
# ## References
#
# - Chen et al. (2021),
#   [Decision Transformer: Reinforcement Learning via Sequence Modeling](https://arxiv.org/abs/2106.01345).
# - Sutton and Barto (2018), *Reinforcement Learning: An Introduction*, chapters 3 and 4, for values and the Bellman
#   equations.
#
# ## What we showed

# %%
from course_lib.methods.policy import Sampling, TextPolicy

lesson.finish(
    metrics={
        "random_optimality": random_optimality,
        "bc_optimality": bc_optimality,
        "filtered_bc_optimality": filtered_optimality,
    },
    claims={
        "A clone is as good as its data, to within 0.05": abs(bc_optimality - random_optimality) < 0.05,
        "Cloning the best walks does better": filtered_optimality > bc_optimality,
        "But it stays under an optimality of 0.9": filtered_optimality < 0.9,
        "No share of the best walks gives the best policy": max(by_share.values()) < 0.999,
    },
    policy=TextPolicy(filtered, Sampling(max_new_tokens=graph.max_moves, seed=config.seed)),
)
