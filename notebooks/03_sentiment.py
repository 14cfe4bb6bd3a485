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
# - choose β by weighing reward against KL divergence, diversity and fluency.
#
# Running it all takes about 2 minutes on two cores with bf16 (longer without), and 3 GB. It downloads two models, 600 MB in all.
# Reading, with the exercises, takes about an hour.

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" needs a GPU
seed = 0
num_processes = 1
output_dir = None  # None is a folder under runs/, named after the settings
resume = True  # False trains again, even if this run exists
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
    model=model, reward_model=reward_model, data=data, encoding=encoding,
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
# classifier, reads the result and scores it. This **reward model** speaks only once, at the end. Which tokens deserve
# the credit is for $Q$ to work out.
#
# We train on one set of these *openers*, and judge on *held-out* ones, which training never sees. The built-in ones
# are neutral. If you give `data`, the openers are the first three words of your texts.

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
print("Some held-out openers:", " | ".join(held_out[:4]))

# %% [markdown]
# ## The data
#
# Offline RL needs episodes, both good and bad. The built-in ones are no real reviews: they are the model's own
# continuations of the training openers, as the walks were the random walker's. They are written once, and then cached.
#
# With `data`, the model first clones your texts, as in lesson 1. The episodes are then your texts, and the model's own
# continuations of their openers. Values mean little far from the data, and a small model writes unlike any person.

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
# - We let the score **travel back sooner**. Lesson 2's target looks one token ahead, so the score needs twenty such hops
#   to reach the first word. Ours is a blend of looking one, two, three or more ahead, each weighted `td_lambda` = 0.7
#   times the one before. Half as many episodes are then enough.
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
# The reward came only at the end of each text, yet the values have learned to see it coming from the first adjective.
# The lower value is well above −8. The expectile is one reason: $V$ assumes a better-than-average choice at each of the
# tokens still to come, and a review that begins badly can be turned round. (The V term *rises*, because $Q$ is learning
# that some tokens are much better than others.)
#
# ## Reading the policy's mind
#
# Below, each token is coloured by its advantage: how much it raised (blue) or lowered (orange) the expected score.
# Hover for the number. The chart shows the next token's probabilities before and after steering. The random numbers are
# the same for every setting, so only your change alters the text. Try these:
#
# 1. At β = 0, find the token at which a review turns sour. Most other tokens hardly matter.
# 2. Make β negative. The same heads now write scathing reviews.
# 3. Give a hostile prompt, such as "This film is a boring mess", and see how the policy digs itself out.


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
    beta=Slider("β", [-4, -2, -1, 0, 0.5, 1, 2, 4, 8, 16], steering.beta),
    temperature=Slider("temperature", [0, 0.5, 0.7, 1, 1.5], steering.temperature),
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
# ### Exercise 2: KL divergence (medium, 10 minutes)


# %%
def my_kl_divergence(scores, reference):  # the logits of q and of p: [rows, tokens]; result: [rows]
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
# **Predict.** We now sample at several values of β, up to far beyond our default. Which cost will be the first to hurt?

# %%
from course_lib.tasks.sentiment import evaluate_steering

prompts = repeat_to(held_out, config.n_sweep_samples)
betas = [round(factor * steering.beta, 6) if factor != 1 else steering.beta for factor in (0, 0.25, 0.5, 1, 2, 8)]
sweep = {beta: evaluate_steering(policy, classifier, prompts, beta) for beta in betas}
kit.plot_sweep({beta: result.metrics for beta, result in sweep.items()}, chosen=steering.beta)

# %% [markdown]
# The first few nats buy most of the reward. Beyond the orange point, our default, there is little left to gain, and the
# costs go on growing. Numbers only hint at what that means, so read the samples.

# %%
shown = (betas[0], steering.beta, betas[-1])
table(["β", "Sample"], [(f"{beta:g}", text) for beta in shown for text in sweep[beta].texts[:4]])

# %% [markdown]
# With too much β, the language model has no say among its 20 candidates. The policy piles up whatever words the heads
# like best, whatever the prompt, and the classifier goes on applauding. This is **reward hacking**: the reward was a
# stand-in for what we wanted, and we pushed until the two came apart. Lesson 4 builds a guard against it into the
# training itself.
#
# ## Going further
#
# Change the parameters at the top, and run the notebook again.
#
# | To try | Set |
# |---|---|
# | Real reviews | `data = "stanfordnlp/imdb"`, or a file of your own |
# | Another model | `model = "EleutherAI/pythia-70m"` or `"HuggingFaceTB/SmolLM2-135M"` |
# | Dense heads on a trainable trunk, as in the paper (they learn far more slowly) | `overrides = {"heads": "dense", "n_layers_unfrozen": 2, "n_q_heads": 1, "steps": 200, "alpha": 0.5, "td_lambda": 0}` |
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
# - The factored heads, the frozen trunk, the blended targets and steering among the top k are ours. The paper trains
#   whole transformers with dense heads, one-step targets and the conservative term.
# - Sentiment is not among the paper's tasks. It is the customary first test of steering by reward.
# - One classifier both trains and judges the policy here, which flatters it. A serious study needs a separate judge.
#
# ## References
#
# - Snell et al. (2022),
#   [Offline RL for Natural Language Generation with Implicit Language Q Learning](https://arxiv.org/abs/2206.11871).
# - Ziegler et al. (2019), [Fine-Tuning Language Models from Human Preferences](https://arxiv.org/abs/1909.08593), for
#   the sentiment task.
# - Li et al. (2016),
#   [A Diversity-Promoting Objective Function for Neural Conversation Models](https://arxiv.org/abs/1510.03055), for
#   distinct-2.
#
# ## What we showed
#
# The final figures come from a larger set of samples than the charts above. A mean of samples is noisy: its **standard
# error** says by how much, and two of them either way make a 95% interval.

# %%
prompts = repeat_to(held_out, config.n_samples)
before, after = (evaluate_steering(policy, classifier, prompts, beta).metrics for beta in (0, steering.beta))
default, excessive = sweep[steering.beta].metrics, sweep[betas[-1]].metrics

lesson.finish(
    metrics={**{f"{name}_base": before[name] for name in ("positive", "distinct2", "perplexity")}, **after},
    claims={
        "Unsteered, the mean P(positive) is between 0.4 and 0.65": 0.4 <= before["positive"] <= 0.65,
        "Steered, it is 0.95 or more, within two standard errors": after["positive"] + 2 * after["positive_stderr"]
        >= 0.95,
        "That costs at most 10 nats": after["kl"] <= 10,
        "It keeps at least 70% of distinct-2": after["distinct2"] >= 0.7 * before["distinct2"],
        "Eight times the β costs more KL and diversity": excessive["kl"] > default["kl"]
        and excessive["distinct2"] < default["distinct2"],
    },
    policy=policy,
)
