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
# # Project: write GRPO
#
# **Can you write all of GRPO from its description, and land where its expected gradient is zero?**
#
# GRPO is PPO without a critic: it samples several responses to each prompt, and compares them with each other. Here you
# are given only a task and a small network. You write the rollout, the advantages, the loss and the loop, in about 50
# lines. The solver grades the result on the walks. Then the same functions, unchanged, teach `distilgpt2` to write
# kinder reviews.
#
# Read lesson 4, and lesson 9's section on GRPO, first. Stages 1 and 2 are also those of the PPO project, so bring your
# answers if you have done it. Writing it takes about two hours.

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" trains for longer on text
seed = 0  # chooses the graph, the samples and the initial weights
num_processes = 1  # your own loop always runs in one process, on the CPU
output_dir = None  # None is a new folder under runs/
resume = None  # a project keeps no checkpoints, so it trains anew either way
overrides = {}  # such as {"walks.group_size": 2}, or {"text.steps": 30}
model = None  # a Hub id or a folder; None is the profile's, distilbert/distilgpt2
reward_model = None  # a sentiment classifier; None is the profile's, DistilBERT fine-tuned on SST-2

# %% tags=["hide-cell"]
import copy  # noqa: F401  (for your code)

import torch

from course_lib import Classifier, load_model
from course_lib.classroom import plots, walk_plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.projects import given, grading
from course_lib.classroom.projects import project_grpo as kit
from course_lib.classroom.text import table
from course_lib.methods import Lora, Sampling, TextPolicy, add_adapter, standard_error
from course_lib.tasks.sentiment import HELD_OUT_OPENERS, TRAINING_OPENERS
from course_lib.tasks.walks import random_graph, random_walker, solver

lesson = Lesson("project_grpo", kit.PROFILES, globals())
config = lesson.config
graph = random_graph(config.seed)

# %% [markdown]
# ## How a project works
#
# Each stage asks for one function, in plain PyTorch. When you run its cell in the notebook, a check tries your function
# on **probes**: small inputs and tiny tasks. It judges only the results, so write in your own way. If it recognises a
# mistake, it names it, and otherwise it shows where the results differ. A hint and a solution are folded away under it.
#
# A check's result can be called like a function. So after `rollout = kit.ROLLOUT.check(my_rollout)`, later stages
# should call `rollout(...)`. That runs your function once it is solved, and the solution until then, so you can take
# the stages in any order.
#
# A batch of episodes is laid out as in lesson 1. `tokens` is `[batch, time]`, and holds the prompts, then the
# responses, then padding. **Position $t$ holds the state after token $t$, and its action is token $t+1$.** So whatever
# belongs to an action has one column fewer, `[batch, time - 1]`. Such is `mask`, which is true at the actions. Here is
# a row with a prompt of two tokens and a response of two:
#
# | Position $t$ | 0 | 1 | 2 | 3 | 4 |
# |---|---|---|---|---|---|
# | `tokens` | The | film | shines | EOS | EOS (padding) |
# | Its action | film | shines | EOS | EOS | |
# | `mask` | false | true | true | false | |
#
# Every row has at least one action, and its actions are side by side. A function must leave the tensors that it is
# given as they were, unless its stage says otherwise.
#
# ## What you are given
#
# The first task is lesson 1's. A walk follows the edges of a graph, and stops at the goal or after nine moves. Each
# move has a reward of −1, or −2 if it is the ninth and misses the goal. The *random walker* takes each way out with
# equal chance. There are so few walks that a *solver* can grade any policy exactly.
#
# | Name | What it is |
# |---|---|
# | `task.prompts(count)` | Random prompts, `[count, prompt length]`. On the walks, a prompt is one starting node. |
# | `task.score(tokens, mask)` | One score for each finished episode, `[batch]`. On the walks, it is the return. |
# | `task.eos`, `task.max_new_tokens` | The token that ends an episode, and the limit on a response |
# | `network(tokens)` | The policy's logits in the state after each token, `[batch, time, vocab]` |
# | `network.next_logits(tokens)` | The logits at the last position alone, `[batch, vocab]` |
# | `settings` | The method's numbers, such as `settings.steps`. Each stage names those that it needs. |
#
# The network starts as the random walker.

# %% alt="A loop. The network samples a batch, which passes through the rollout, log-probabilities and group advantages. Minibatches of it go to the loss, which includes the KL term, and updates the network." caption="How the functions that you will write fit together, numbered by stage." tags=["remove-input"]
plots.diagram("project_grpo")

# %% [markdown]
# ### Stage 1: the rollout (medium, 20 minutes)
#
# A **rollout** samples episodes from a policy. Continue every prompt, one token at a time, for at most `max_new_tokens`
# tokens. `next_logits(tokens)` takes rows that hold the whole text so far, and gives the logits of each row's next
# token, `[rows, vocab]`. Sample from their softmax. Give it many rows at once: a call for each would be slow.
#
# An episode ends when it samples the token `eos`. That token is an action like any other. Fill the rest of its row with
# `eos`, as padding. You may stop early once every episode has ended. All the prompts have the same length, which may be
# more than 1, and a prompt may itself contain `eos`.
#
# Return `tokens`, which include the prompts, and the boolean `mask`. No gradients are needed.


# %%
def my_rollout(next_logits, prompts, eos, max_new_tokens):  # prompts: [batch, prompt length]
    raise NotImplementedError


rollout = kit.ROLLOUT.check(my_rollout)
rollout

# %% [markdown]
# ### Stage 2: the log-probability of each action (easy, 10 minutes)
#
# `logits[:, t]` is what the network says after reading token $t$. Return $\log \pi(a_t \mid s_t)$ for every position
# that has a next token, whether or not it is masked. The gradient must flow through. Illegal moves have a logit of
# $-\infty$, and legal ones may be very unlikely. (No sampled token is illegal, and nor is the padding. So your results
# will be finite, and later stages can safely multiply them by the mask.)


# %%
def my_action_log_probs(logits, tokens):  # [batch, time, vocab] and [batch, time]; the result: [batch, time - 1]
    raise NotImplementedError


action_log_probs = kit.LOG_PROBS.check(my_action_log_probs)
action_log_probs

# %% [markdown]
# ### Stage 3: group advantages (easy, 10 minutes)
#
# The first `group_size` episodes share one prompt, the next `group_size` share another, and so on. An episode's
# advantage is its score $R_i$, less the mean of the $n$ scores in its group. That mean is the baseline for which PPO
# needs a critic.
#
# $$A_i = R_i - \operatorname{mean}(R_1, \dots, R_n).$$
#
# If `scale` is true, also divide by the group's standard deviation (PyTorch's default `std`) plus 0.0001.


# %%
def my_group_advantages(scores, group_size, scale):  # scores and the result: [batch]
    raise NotImplementedError


group_advantages = kit.GROUP_ADVANTAGES.check(my_group_advantages)
group_advantages

# %% [markdown]
# ### Stage 4: the KL term (medium, 10 minutes)
#
# GRPO keeps the policy near the reference by a term in its loss. The term should be
# $\mathrm{KL}(\pi \,\|\, \pi_{\text{ref}})$ in each state, but we have only the one action that was sampled there, and
# it was sampled from $\pi_{\text{old}}$. For that action, let
#
# $$u = \frac{\pi_{\text{ref}}}{\pi}, \qquad \rho = \frac{\pi}{\pi_{\text{old}}}, \qquad
# k = \rho\, (u - 1 - \log u).$$
#
# The bracket is known as $k_3$, and is never negative. The ratio $\rho$ is an importance weight, which turns a mean
# under $\pi_{\text{old}}$ into one under $\pi$. So
#
# $$\begin{aligned}
# \mathbb{E}[k] &= \sum_a \pi\, (u - 1 - \log u) \\
# &= \sum_a \pi_{\text{ref}} - \sum_a \pi + \sum_a \pi \log \frac{\pi}{\pi_{\text{ref}}} \\
# &= \mathrm{KL}(\pi \,\|\, \pi_{\text{ref}}).
# \end{aligned}$$
#
# This holds whatever $\pi$ is, so the mean gradient of $k$ is the gradient of the KL. Return $k$ at every position.
# Both of its factors must keep their gradients.


# %%
def my_kl_term(log_probs, reference_log_probs, old_log_probs):  # these and the result: [batch, time - 1]
    raise NotImplementedError


kl_term = kit.KL_TERM.check(my_kl_term)
kl_term

# %% [markdown]
# ### Stage 5: collecting a batch (medium, 15 minutes)
#
# Draw `settings.n_prompts` prompts. Sample `settings.group_size` episodes of each from `network.next_logits`, with each
# group's rows side by side, and score them with one call of `task.score`. `reference` is a frozen network of the same
# kind. Return a dict:
#
# | Key | What it holds |
# |---|---|
# | `"tokens"`, `"mask"` | The episodes |
# | `"old_log_probs"` | The log-probabilities of the actions under `network`, as it is now |
# | `"reference_log_probs"` | The same under `reference` |
# | `"advantages"` | `[batch, time - 1]`: every action gets its episode's advantage, with `settings.scale`. Where the mask is false, they are 0. |
#
# These numbers stay fixed while the batch is trained on, so none of them may carry a gradient. The dict may hold more,
# and where the mask is false a log-probability may be any finite number.


# %%
def my_collect(network, reference, task, settings):
    raise NotImplementedError


collect = kit.COLLECT.check(my_collect)
collect

# %% [markdown]
# ### Stage 6: the loss (medium, 15 minutes)
#
# `batch` is a dict like that one, or some of its rows. Run `network` on its tokens again, this time with gradients. An
# action's loss is minus PPO's clipped surrogate objective, plus the KL term:
#
# $$L_t = -\min\big(\rho_t A_t,\; \operatorname{clip}(\rho_t,\, 1 - \epsilon,\, 1 + \epsilon)\, A_t\big) + c\, k_t.$$
#
# $\epsilon$ is `settings.clip`, and $c$ is `settings.kl_coef`. Return one number: the mean of $L_t$ over all the
# actions of the batch.


# %%
def my_grpo_loss(network, batch, settings):
    raise NotImplementedError


grpo_loss = kit.LOSS.check(my_grpo_loss)
grpo_loss

# %% [markdown]
# ### Stage 7: the training loop (medium, 20 minutes)
#
# First make the reference, with `copy.deepcopy(network)`. Then, for each of `settings.steps` steps:
#
# 1. Collect a batch.
# 2. Make `settings.epochs` passes over it. In each, shuffle the episodes anew, and split them into minibatches of
#    `settings.minibatch_size`. If some episodes are left, they make a last, smaller minibatch.
# 3. For each minibatch, compute the loss, and make one update with the `optimizer` that you are given.
#
# Train `network` in place, and return nothing. Get each gradient to the optimiser in any way you like, but do not clip
# it, or change the learning rate.
#
# This is the last check. After its probes, it trains with your code on a graph of its own, and has the solver grade the
# result, so it is slower than the others. To pass, you need an exact score of at least 0.95, which the next section
# explains.


# %%
def my_train(network, optimizer, task, settings):
    raise NotImplementedError


train = kit.TRAIN.check(my_train)
train

# %% [markdown]
# ## Against the exact optimum
#
# Where should GRPO come to rest? Look at one state $s$, and write $Q(s, a)$ for the mean score that follows action $a$
# under the present policy. The group's mean includes the episode's own score, so the expected advantage is
# $\frac{n-1}{n}\, Q(s, a)$, less a baseline. The KL term adds only this state's own KL. So in each state the expected
# gradient is that of
#
# $$\tfrac{n-1}{n} \sum_a \pi(a \mid s)\, Q(s, a) - c \cdot \mathrm{KL}\big(\pi(\cdot \mid s) \,\|\,
# \pi_{\text{ref}}(\cdot \mid s)\big),$$
#
# with $Q$ held fixed. That has the form of lesson 4's objective, so its maximum is at
#
# $$\pi^*(a \mid s) \;\propto\; \pi_{\text{ref}}(a \mid s)\, \exp\!\Big(\tfrac{n-1}{n}\, Q(s, a) / c\Big).$$
#
# $Q$ depends only on the policy in later states, so the solver finds $\pi^*$ by working back from the last move. It is
# not quite PPO's optimum, whose $Q$ also counts the KL penalties still to come. (This leaves out the division by the
# group's deviation, so `scale` is false on the walks. It also takes the number of actions in a batch as fixed, which is
# nearly so in a large one.) We grade by the share of the way to $\pi^*$ that training has come:
#
# $$\text{exact score} = 1 - \frac{\mathrm{KL}(\pi \,\|\, \pi^*)}{\mathrm{KL}(\pi_{\text{ref}} \,\|\, \pi^*)}.$$
#
# It is 0 for the random walker, and 1 for $\pi^*$. The solver computes it over every possible walk, with no sampling.
#
# Your own code runs below for each stage that is solved. But the solution's loop calls only the solution's functions,
# so your code trains only once your loop is solved.

# %% tags=["hide-input"]
stages = {"Rollout": rollout, "Log-probabilities": action_log_probs, "Advantages": group_advantages}
stages |= {"KL term": kl_term, "Collecting": collect, "Loss": grpo_loss, "Loop": train}
table(["Stage", "Status"], [(name, verdict.status) for name, verdict in stages.items()])

# %% [markdown]
# **Predict before you run.** The best possible walker goes straight to the goal. Will the trained one?

# %% alt="A curve of mean return by step. It climbs steeply, and then wavers about a dashed horizontal line." caption="The mean return of each batch as GRPO trains on the walks. It levels off at the return of the exact optimum."
on_walks = lesson.settings("walks", steps=60, n_prompts=96, group_size=8, minibatch_size=384, lr=6e-4, kl_coef=1.0)

torch.manual_seed(config.seed)
task = given.walk_task(graph)
network = given.Actor(random_walker(graph, seed=config.seed).requires_grad_())
train(network, torch.optim.Adam(network.parameters(), on_walks.lr), task, on_walks)

learned, optimum = grading.policy_of(network.next_logits, graph), kit.optimum(graph, on_walks)
exact_score = grading.exact_score(graph, learned, optimum)
print(f"Exact score: {exact_score:.3f}")
grading.plot_scores(task, "mean return of the batch", solver.mean_return(graph.states, optimum))

# %% alt="Two drawings of the same graph, with arrows whose width shows how often each move is made. In both, thick blue arrows lead toward the goal, and fainter orange ones make detours." caption="The moves of the trained policy, beside those of the exact optimum. Blue arrows lie on a shortest path, and the two policies agree on the detours too." tags=["hide-input"]
walk_plots.plot_policies(graph, {"Trained": learned, "The exact optimum": optimum})

# %% [markdown]
# Both keep some orange detours. That is right: there the pull of the return and the pull of the KL term balance.
#
# ## The same functions, in English
#
# Nothing that you wrote knows about graphs. So we change only what is given. The task is now lesson 4's: a prompt is
# the start of a film review, and the score is a classifier's probability that the review is positive. The network is
# `distilgpt2`, with a LoRA adapter on its top two blocks. Prompts now have several tokens, where a walk's had only one,
# so the probes with a prompt start to matter. We keep only the prompts of one length, so that none needs padding.
# Advantages are now scaled, as is usual.

# %%
config = lesson.settings(max_new_tokens=10, n_samples=128)
base = load_model(config.model, config.precision)
classifier = Classifier(config.reward_model, config.precision)
reviews = given.review_task(base, classifier, TRAINING_OPENERS, config.max_new_tokens)
held_out = given.review_task(base, classifier, HELD_OUT_OPENERS, config.max_new_tokens)

# %% alt="A jagged curve of the mean probability of being positive, by step. It starts near one half, and ends well above that." caption="The classifier's mean score of each batch as GRPO trains on reviews. The batches are small, so the rise is noisy."
on_text = lesson.settings("text", steps=16, n_prompts=4, group_size=8, lr=2e-3, kl_coef=0.15, scale=True)

torch.manual_seed(config.seed)
writer = given.Actor(add_adapter(base, Lora(top_blocks=2)))
train(writer, torch.optim.Adam(writer.parameters(), on_text.lr), reviews, on_text)
grading.plot_scores(reviews, "mean P(positive) of the batch")

# %% [markdown]
# Your rollout now samples from both models, on prompts that training never saw.

# %%
untrained = given.Actor(base).next_logits
before = grading.reviewed(rollout, base, held_out, config.n_samples, untrained, untrained)
after = grading.reviewed(rollout, base, held_out, config.n_samples, writer.next_logits, untrained)
rows = zip(before.texts, before.positive.tolist(), after.texts, after.positive.tolist(), strict=True)
table(["Before", "P(positive)", "After", "P(positive)"], list(rows)[:4])

# %% [markdown]
# Read the samples, and not only their scores: the classifier is easy to please, even with nonsense. After so short a
# run, some texts score lower than before, and four are too few to show the gain. The last cell's metrics give it, as
# `positive`, and also its price. `kl` is the KL from the reference, in nats a text, and `distinct2`, the share of word
# pairs that are different, falls a little.
#
# ## Going further
#
# Change the method. A failed check would put the solution in its place, so go round the check. Once your loop is
# solved, edit `my_kl_term`, say, write `kl_term = my_kl_term`, and run the cell that trains on the walks again. What
# does the exact score become if the KL term has no $\rho$, as in the first GRPO paper? If the loss is averaged within
# each episode first? Lesson 10 measures what such choices do to the gradient.
#
# ## How this differs from the paper
#
# - The paper averages the loss within each episode, and then over the episodes. We average over all the actions, as the
#   library does by default.
# - The paper's KL term is $k_3$ without $\rho$. On-policy it has the same value, but another gradient.
# - Your rollout reads the whole text again for each new token. The library keeps a KV cache, and reads a group's prompt
#   only once.
# - To get checkpoints, logs and several GPUs, put your loss in a `course_lib.Learner`. The manual's page "Write a
#   method" shows how.
#
# ## References
#
# - Shao et al. (2024),
#   [DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models](https://arxiv.org/abs/2402.03300).
# - Schulman et al. (2017), [Proximal Policy Optimization Algorithms](https://arxiv.org/abs/1707.06347).
#
# ## What we showed
#
# GRPO takes its baseline from the other responses to a prompt, so it needs no critic. It comes to rest where the return
# and the KL term pull equally, and on the walks we can check that it does. Text needs another network and another task,
# and no other code.

# %% tags=["hide-input"]
baseline = {f"{name}_base": value for name, value in before.metrics.items()}
metrics = {"exact_score": exact_score, **baseline, **after.metrics}
gain = after.positive - before.positive
claims = {
    "On the walks, training closes at least 95% of the gap to the exact optimum": exact_score >= 0.95,
    "On held-out prompts, the reviews grow more positive, by over four standard errors": (
        gain.mean() > 4 * standard_error(gain)
    ),
}
policy = TextPolicy(writer.model, Sampling(config.max_new_tokens, seed=config.seed))
lesson.finish(metrics, claims, policy)
