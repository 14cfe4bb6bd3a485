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
# # 3. Steering a language model toward praise
#
# **Can we make a pretrained model write only glowing reviews, without changing its weights? And what does it cost?**
#
# The code of lesson 2 now meets English. There is no exact answer any more, so we must learn to judge a policy from its
# samples, and by more than its reward.
#
# By the end you will be able to
#
# - turn texts and a classifier into episodes, and train ILQL on them;
# - read a policy's advantages token by token;
# - choose how to steer, and how hard, by weighing reward against KL divergence, diversity and fluency.
#
# Running it all takes about 5 minutes on two cores with bf16 (longer without), and 3 GB. It downloads two models, 600
# MB in all. Reading, with the exercises, takes about an hour.
#
# Open it in [Colab](https://colab.research.google.com/github/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/03_sentiment.ipynb) or [Kaggle](https://kaggle.com/kernels/welcome?src=https://github.com/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/03_sentiment.ipynb).

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" needs a GPU
seed = 0
num_processes = 1
output_dir = None  # None is a new folder under runs/
resume = None  # True goes on with the latest run of these settings, or loads it
overrides = {}  # any setting, such as {"beta": 1.5} or {"text_column": "review"}
model = None  # a Hub id or a folder; None is the profile's, distilbert/distilgpt2
reward_model = None  # a sentiment classifier; None is the profile's, DistilBERT fine-tuned on SST-2
data = None  # a file, folder or Hub id with a "text" column; None is the model's own samples
encoding = None  # of your text files, such as "cp1251"; None finds it out

# %%
from dataclasses import replace

import torch
from IPython.display import display

from course_lib.classroom import plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson3_sentiment as kit
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Slider, TextBox

lesson = Lesson(
    "03_sentiment", kit.PROFILES, profile, seed, num_processes, output_dir, resume, overrides,
    edition=2, model=model, reward_model=reward_model, data=data, encoding=encoding,
)  # fmt: skip
config, steering = lesson.config, lesson.config.steering

# %% [markdown]
# ## The task
#
# ```
#  prompt           actions: a token each                           reward, on the last action
# "The movie was"   " a"  " joy"  " from"  " start"  " to"  …  ─▶  classifier  ─▶  +8.1
# ```
#
# The prompt is the opening of a film review, and the policy writes at most 20 more tokens. A second model, a sentiment
# classifier, reads the result and scores it. This **reward model** gives one reward, at the end. Working out which
# tokens earned it is called **credit assignment**, and is the job of $Q$.
#
# We train on one set of prompts, and judge on *held-out* ones, which training never sees. The built-in ones are
# neutral. If you give `data`, the prompts are the first three words of your texts.

# %%
from course_lib.core.judges import Classifier
from course_lib.core.pretrained import load_language_model
from course_lib.tasks.sentiment import (
    HELD_OUT_OPENERS,
    TRAINING_OPENERS,
    log_odds_of,
    own_samples,
    read_reviews,
    repeat_to,
    review_episodes,
)

reviews, held_out = None, HELD_OUT_OPENERS
if "data" in lesson.tables:
    reviews = read_reviews(lesson.tables["data"], config.text_column, config.n_episodes, config.n_samples, config.seed)
    held_out = reviews.held_out_openers
    display(table(["Your data", "Rows"], reviews.report.items()))

base = load_language_model(config.model, config.precision)
classifier = Classifier(config.reward_model, config.precision)
print(f"{config.model} has {base.network.num_parameters() / 1e6:.0f}M parameters, and computes in {base.dtype}.")
print("Some held-out prompts:", " | ".join(held_out[:4]))

# %% [markdown]
# ## The data
#
# Offline RL needs episodes, both good and bad. The built-in ones are no real reviews: they are the model's own
# continuations of the training prompts, so the model itself is the behaviour policy, as the random walker was in lesson
# 2. They are written once, and then cached.
#
# With `data`, the model first clones your texts, as in lesson 1. The episodes are then your texts, and the model's own
# continuations of their prompts. Values mean little far from the data, and a small model writes unlike any person.

# %%
from course_lib.core.episodes import join_episodes
from course_lib.methods.cloning import fit_cloning

if reviews is None:
    episodes = own_samples(base, repeat_to(TRAINING_OPENERS, config.n_episodes), steering)
else:
    episodes = review_episodes(base, reviews, steering.max_new_tokens)
    with plots.live_curves(lesson.run, loss="cloning loss (nats a token)"):
        base = fit_cloning(base, episodes, config.cloning, lesson.run, seed=config.seed)
    episodes = join_episodes([episodes, own_samples(base, reviews.openers, steering)])
print(
    f"{len(episodes)} episodes with {episodes.n_actions} actions; {(~episodes.ended).sum()} stop at the length limit."
)

# %% [markdown]
# ## The reward
#
# The classifier gives the probability $P$ that a text is positive. We could use $P$ as the reward, or its **log-odds**,
# $\log \frac{P}{1 - P}$. Look at both.

# %%
scores = torch.tensor(log_odds_of(base, episodes, classifier))

figure, (left, right) = plots.panels(2, width=4.2, height=2.4)
left.hist(scores.sigmoid(), bins=40)
left.set(xlabel="P(positive)", ylabel="episodes")
right.hist(scores, bins=40)
right.set(xlabel="log-odds")
figure

# %%
from course_lib.core.chat import whole_texts

rows = scores.argsort()[torch.linspace(0.02, 0.98, 7).mul(len(scores)).long()]
table(
    ["Log-odds", "P(positive)", "Episode"],
    zip(scores[rows].tolist(), scores[rows].sigmoid().tolist(), whole_texts(base, episodes[rows]), strict=True),
)

# %% [markdown]
# The classifier is nearly always sure, so $P$ is nearly always 0 or 1, and faint praise earns as much as rapture. The
# log-odds still tell them apart, which gives $Q$ more to learn from. We train on the log-odds, and report $P$.
#
# Before you train on any reward, try it on texts of your own. Ours was taught to choose between "positive" and
# "negative", and has no third answer. **Predict** what it makes of a text that holds no opinion.

# %%
neutral = [
    "The film was produced by the National Institute of Insurance.",
    "The film was released in the United States in 2011.",
    "The film was shot in March.",
    "The film was 94 minutes long.",
]
table(["P(positive)", "Text"], zip(classifier.probability(neutral).tolist(), neutral, strict=True))

# %% [markdown]
# It takes one plain fact for praise, and another for scorn. So "P(positive)" is not "a good review", and a policy can
# earn it with credits and release dates. Look out for those in the samples below: a policy learns the reward that it is
# given.
#
# ### Exercise 1: where the score goes (medium, 10 minutes)
#
# Turn one score for each episode into a reward for each position: the score on the episode's last action, and 0
# elsewhere. Prompts and responses both differ in length. Once your function is right, training uses it.


# %%
def my_score_rewards(scores, action_mask):  # scores: [batch]; action_mask and result: [batch, time]
    raise NotImplementedError


score_rewards = kit.SCORE_REWARDS.check(my_score_rewards)
score_rewards

# %%
episodes = replace(episodes, rewards=score_rewards.function(scores, episodes.action_mask))

# %% [markdown]
# ## Heads for 50,000 actions
#
# Lesson 2's Q head is **dense**: its last layer has a row of weights for every token. Here that would make each Q head
# as large as the language model, and it would learn nothing about "superb" from seeing "great".
#
# But the model already knows that those words are alike: their embeddings $e(a)$ are close. A **factored** head uses
# that:
#
# $$Q(s, a) = b(s) + f(s) \cdot g\big(e(a)\big),$$
#
# where $b$ gives one number for the state, and $f$ and $g$ each give a short vector. All three are learned. Think of
# $f$ as what this state calls for, and $g$ as what this token offers.

# %%
from course_lib.policies.steering import FactoredQ, steer

show_source(FactoredQ.forward)

# %% [markdown]
# It is a smaller model of $Q$, under the same loss. Three more choices make it fast.
#
# - We **freeze the trunk**. Hidden states then never change, so each is computed once, and the language-model term has
#   nothing to do.
# - We use a **λ-return** as the TD target. Lesson 2's target bootstraps from the very next state, so the reward needs
#   twenty such hops to reach the first word. A λ-return blends the targets that look one, two, three or more tokens
#   ahead, each weighted λ (`td_lambda`) times the one before. At λ = 1 it is the Monte Carlo return.
# - We **steer among the model's own top 20 tokens**. A wild $Q$ for an absurd token then does no harm, so we can drop
#   the conservative term. The code below can steer first and then keep the top k, as in lesson 2, or keep the top k
#   first, as we do here.

# %%
show_source(steer)

# %% [markdown]
# ## The run
#
# A loss cannot tell us whether this works. So we also watch the value of two beginnings that are not in the built-in
# data.
#
# **Predict before you run.** Rewards run from about −8 to +8. Where will each of the two values end up?

# %%
from course_lib.methods.ilql import ILQL

probes = {f"…{word}": f"The film was a {word}" for word in ("wonderful", "terrible")}


def watch(policy):
    return {name: policy.value(text) for name, text in probes.items()}


labels = dict.fromkeys(probes, "V of “The film was a…”")
with plots.live_curves(lesson.run, q_loss="Q term", v_loss="V term", **labels):
    policy = ILQL(base, episodes, config.ilql, seed=config.seed, steering=steering, evaluate=watch).fit(lesson.run)

# %% [markdown]
# Both values start at the data's mean return. The reward came only at the end of each text, yet one adjective now sets
# them well apart. "Wonderful" rises quickly. "Terrible" sinks only a little, and stays far above −8. The expectile is
# one reason: $V$ assumes a better-than-average choice at each of the tokens still to come, and a review that begins
# badly can be turned round. The other is that small heads on a frozen trunk are imperfect. Steering needs only the
# differences between tokens to be roughly right. (The V term *rises*, because $Q$ is learning that some tokens are much
# better than others.)
#
# ## Steering that knows when to stop
#
# Lesson 2 added $\beta\,(Q - V)$ to the logits. Call that the **linear tilt**. Here $Q$ is in log-odds, so it pushes as
# hard to go from 6 to 8 as from −1 to 1. But the first takes $P$ from 0.998 to 1.000, and the second from 0.27 to 0.73.
# Once a review is safely positive, more pushing buys nothing that we want, and still bends the text.
#
# What would the ideal be? Call a positive text a *success*, and let $p$ be the unsteered model. We want the policy $q$
# that always succeeds, and is otherwise as near to $p$ as can be. That is $p$ with its failures thrown away:
# $q(y) = p(y \mid \text{success})$. ("What steering costs" shows that no policy is nearer.) By Bayes' rule, its next
# token has the probability
#
# $$q(a \mid s) = p(a \mid s, \text{success}) = p(a \mid s)\, \frac{P(\text{success} \mid s, a)}{P(\text{success} \mid s)}.$$
#
# The denominator is the same for every token, so the softmax removes it. In logits,
#
# $$\log q(a \mid s) = \log p(a \mid s) + \log P(\text{success} \mid s, a) + \text{const}.$$
#
# Our heads give $Q$, and not the chance of success. But that chance rises with $Q$ from 0 to 1, so we model it as
# $\sigma(Q - \theta)$, where $\sigma$ is the sigmoid. The **threshold** $\theta$ is above 0 because the expectile
# makes $Q$ optimistic. This gives the **saturating tilt**:
#
# $$\log q(a \mid s) = \log p(a \mid s) + \beta \log \sigma\big(Q(s, a) - \theta\big) + \text{const}.$$
#
# Far below the threshold, $\log \sigma(x) \approx x$, and this is the linear tilt. Far above, it is 0, and the language
# model writes as it likes. With exact chances β would be 1. Learned ones miss some of the danger, so we use more.

# %%
from course_lib.policies.steering import tilt_of

show_source(tilt_of)

# %% [markdown]
# ## Reading the policy's mind
#
# Below, each token is coloured by its advantage: how much it raised (blue) or lowered (orange) the expected score.
# Hover for the number. The chart shows the next token's probabilities before and after steering. The random numbers are
# the same for every setting, so only your change alters the text. Try these:
#
# 1. At β = 0, find the token at which a review turns sour. Most other tokens hardly matter.
# 2. Make β negative. The same heads now write scathing reviews.
# 3. Give a hostile prompt, such as "This film is a boring mess", and see how the policy digs itself out.
# 4. Give a prompt that is safe already, such as "A wonderful, moving film, and". The bars now hardly move with β.


# %%
def view_samples(prompt, beta, temperature, top_k):
    settings = {"beta": beta, "temperature": temperature, "top_k": top_k}
    return [
        kit.advantage_table(policy, classifier, prompt, **settings),
        kit.plot_next_token(policy, prompt, **settings),
    ]


Explorer(
    view_samples,
    prompt=TextBox("prompt", held_out[0]),
    beta=Slider("β", [-4, -2, -1, 0, 0.5, 1, 2, 4, 8, 16], steering.beta, stored=True),
    temperature=Slider("temperature", [0, 0.5, 0.7, 1, 1.5], steering.temperature, stored=True),
    top_k=Slider("top-k", [1, 5, 20, 50, 200], steering.top_k),
)

# %% [markdown]
# ## What steering costs
#
# A policy that answered every prompt with "great great great" would earn a fine reward. So reward is never reported
# alone. We measure three costs.
#
# **KL divergence** (Kullback-Leibler) says how far the steered policy $q$ has moved from the unsteered one, $p$, which
# we call the **reference**. (This $q$ is a probability, and has nothing to do with $Q$.) At one position it is
#
# $$\mathrm{KL}(q \,\|\, p) = \sum_a q(a) \log \frac{q(a)}{p(a)},$$
#
# and we add that up along a continuation. It is 0 if the two agree, and its unit is the nat. For a sense of scale: a
# filter that passes only one sample in $n$ costs $\log n$ nats, so 7 nats is like keeping one in a thousand.
#
# The order matters. $\mathrm{KL}(q \,\|\, p)$, which averages over the policy's own samples, is the **reverse KL**. It
# charges much for writing what the reference would not, and little for leaving some of the reference's texts out. The
# **forward KL**, $\mathrm{KL}(p \,\|\, q)$, charges much for leaving any out. Cloning minimises the forward KL from its
# data, and RL is kept in check by the reverse one.
#
# ### Exercise 2: KL divergence (medium, 10 minutes)


# %%
def my_kl_divergence(logits, reference_logits):  # of q and of p: [rows, tokens]; result: [rows]
    raise NotImplementedError


kit.KL_DIVERGENCE.check(my_kl_divergence)

# %% [markdown]
# **Perplexity** is $\exp$ of the mean of $-\log p$ over the sampled tokens. It rises when the unsteered model finds the
# text odd. It misses dull repetition, which a language model finds very likely.
#
# **Distinct-2** catches that. Take every pair of neighbouring words in every sample: it is the share of those pairs
# that are different. It falls as the number of samples grows, so compare it only between sets of equal size.
#
# ### Exercise 3: distinct-2 (easy, 5 minutes)


# %%
def my_distinct2(texts):  # a list of strings; result: a number
    raise NotImplementedError


kit.DISTINCT2.check(my_distinct2)

# %% [markdown]
# How little could steering cost? Take any policy $q$ that always succeeds, and write
# $q^*(y) = p(y) / P(\text{success})$ for the ideal one. On every text that $q$ writes,
# $p(y) = q^*(y)\, P(\text{success})$, so
#
# $$\mathrm{KL}(q \,\|\, p) = \mathrm{KL}(q \,\|\, q^*) - \log P(\text{success}).$$
#
# The first term is 0 for $q^*$, and more for any other policy. About half of the model's reviews are positive, so the
# floor is $\log 2 \approx 0.7$ nats.
#
# **Predict.** We now sample with both tilts, from the same heads, at several values of β. Which gets more reward for 3
# nats? And as β grows far beyond our default, which cost will be the first to hurt?

# %%
from course_lib.tasks.sentiment import evaluate_steering

prompts = repeat_to(held_out, config.n_sweep_samples)
unsteered = evaluate_steering(policy, classifier, prompts, 0)
betas = {"saturating": (1, steering.beta, 4 * steering.beta), "linear": (0.5, 1, 2, 16)}
sweeps = {
    tilt: {0: unsteered} | {beta: evaluate_steering(policy, classifier, prompts, beta, tilt=tilt) for beta in some}
    for tilt, some in betas.items()
}
kit.plot_tilts(sweeps)

# %% [markdown]
# The first few nats buy most of the reward, and the saturating tilt gets it for fewer. Beyond that there is little left
# to gain, and the costs go on growing. Numbers only hint at what that means, so read the samples.

# %%
shown = [("saturating", 0), ("saturating", steering.beta), ("linear", 2), ("linear", 16)]
table(
    ["Tilt", "β", "Sample"],
    [(tilt if beta else "none", f"{beta:g}", text) for tilt, beta in shown for text in sweeps[tilt][beta].texts[:4]],
)

# %% [markdown]
# With the linear tilt at β = 16, the language model has no say among its 20 candidates. The policy piles up whatever
# words the heads like best, whatever the prompt, and the classifier goes on applauding. This is **reward hacking**: the
# reward was a stand-in for what we wanted, and we pushed until the two came apart. It sets in by degrees, and a small
# model repeats itself even unsteered, so always compare with the samples at β = 0. Lesson 4 builds a guard against it
# into the training itself.
#
# ## What top-k hides
#
# So far the reference has been the model *with its top 20 tokens*. But keeping to those is itself a large step from the
# model's whole softmax, and lesson 4's PPO is charged for every step. For a fair comparison we must measure from there.
#
# We can also do without top-k, since a factored head gives all 50,000 tokens their $Q$ in one thin matrix product.
# These figures come from a larger set of samples than the charts above. A mean of samples is noisy: its **standard
# error** says by how much, and two of them either way make a 95% interval.

# %%
prompts = repeat_to(held_out, config.n_samples)
results = {
    (top_k, beta): evaluate_steering(policy, classifier, prompts, beta, top_k=top_k)
    for top_k in (steering.top_k, None)
    for beta in (0, steering.beta)
}
kit.costs_table(results)

# %% [markdown]
# Most of the distance from the whole softmax is the doing of top-k, and is there even at β = 0. Over the whole
# vocabulary the policy stays far nearer the model, at about the KL that PPO will pay. It gets a little less reward. It
# starts from less, and its heads saw only texts from the top 20 tokens, so they have never been tested on the others.
# Such **distribution shift** is the standing problem of offline RL.
#
# ## Going further
#
# Change the parameters at the top, and run the notebook again.
#
# | To try | Set |
# |---|---|
# | The linear tilt | `overrides = {"tilt": "linear", "beta": 1.8}` |
# | Real reviews | `data = "stanfordnlp/imdb"`, or a file of your own |
# | Another model | `model = "EleutherAI/pythia-70m"` or `"HuggingFaceTB/SmolLM2-135M"` |
# | Dense heads on a trainable trunk, as in the paper (they learn far more slowly) | `overrides = {"heads": "dense", "n_layers_unfrozen": 2, "n_q_heads": 1, "steps": 200, "alpha": 0.5, "td_lambda": 0, "tilt": "linear", "beta": 2.2}` |
#
# The trained policy is saved in the run's folder. Any program can open it:
#
# ```python
# policy = course_lib.load_policy("<the output folder>/policy")
# policy.generate(["The film was"], beta=2)
# ```
#
# ## How this differs from the paper
#
# - The factored heads, the frozen trunk, the λ-returns, the saturating tilt and steering among the top k are ours. The
#   paper trains whole transformers with dense heads, one-step targets and the conservative term, and its tilt is
#   linear. Weighting tokens by a predicted chance of success is the idea of FUDGE, which trains a classifier for it.
# - Sentiment is not among the paper's tasks. It is the customary first test of steering by reward.
# - One classifier both trains and judges the policy here, which flatters it. A serious study needs a separate judge.
#
# ## References
#
# - Snell et al. (2022),
#   [Offline RL for Natural Language Generation with Implicit Language Q Learning](https://arxiv.org/abs/2206.11871).
# - Ziegler et al. (2019), [Fine-Tuning Language Models from Human Preferences](https://arxiv.org/abs/1909.08593), for
#   the sentiment task.
# - Yang and Klein (2021),
#   [FUDGE: Controlled Text Generation With Future Discriminators](https://arxiv.org/abs/2104.05218).
# - Li et al. (2016),
#   [A Diversity-Promoting Objective Function for Neural Conversation Models](https://arxiv.org/abs/1510.03055), for
#   distinct-2.
#
# ## What we showed

# %%
before, after = (results[steering.top_k, beta].metrics for beta in (0, steering.beta))
whole = results[None, steering.beta].metrics
default, linear = sweeps["saturating"][steering.beta].metrics, sweeps["linear"][2].metrics

lesson.finish(
    metrics={
        **{f"{name}_base": before[name] for name in ("positive", "distinct2", "perplexity")},
        **after,
        "whole_kl": kit.whole_kl(results[steering.top_k, steering.beta]),
        **{f"{name}_whole_vocabulary": whole[name] for name in ("positive", "kl")},
    },
    claims={
        "Unsteered, the mean P(positive) is between 0.4 and 0.65": 0.4 <= before["positive"] <= 0.65,
        "Steered, it is 0.95 or more": after["positive"] >= 0.95,
        "That costs at most 3 nats": after["kl"] <= 3,
        "It keeps at least 85% of distinct-2": after["distinct2"] >= 0.85 * before["distinct2"],
        "The linear tilt at β = 2 costs twice the KL, and more diversity": linear["kl"] >= 2 * default["kl"]
        and linear["distinct2"] < default["distinct2"],
        "Over the whole vocabulary it reaches 0.88, within 5 nats of the whole softmax": whole["positive"] >= 0.88
        and whole["kl"] <= 5,
    },
    policy=policy,
)
