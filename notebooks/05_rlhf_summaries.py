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
# # 5. RLHF: a learned reward, and how it gets exploited
#
# **When the reward is itself a learned model, what happens if we optimise it as hard as we can?**
#
# Nobody can write down a function for "a good summary". But people can say which of two summaries is better.
# *Reinforcement learning from human feedback* (RLHF) turns such comparisons into a reward, and trains a model on it.
#
# By the end you will be able to
#
# - run the whole pipeline, on our data or on yours;
# - train a reward model on comparisons, and say what its accuracy does not promise;
# - recognise a policy that is exploiting its reward model, and hold it back.
#
# The notebook downloads a model of 14M parameters. Reading, with the exercises, takes about an hour.

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" needs a GPU
seed = 0
num_processes = 1
output_dir = None  # None is a new folder under runs/
resume = None  # True goes on with the latest run of these settings, or loads it
overrides = {}  # any setting, such as {"kl_coef": 0.05} or {"reward.steps": 100}
model = None  # a Hub id or a folder; None is the profile's, EleutherAI/pythia-14m
data = None  # real posts, with the columns "prompt" and "label"; None is generated posts
comparisons = None  # real comparisons, with the columns "prompt", "chosen" and "rejected"
sft_model = None  # a model that is fine-tuned already: skips stage 1
reward_model = None  # a reward adapter's folder, or a classifier: skips stage 2
gold_model = None  # a classifier to be the gold judge
saved_policy = None  # a policy/ folder to evaluate: skips all training
encoding = None  # of your text files, such as "cp1251"; None is UTF-8 or UTF-16

# %% tags=["hide-cell"]
from functools import partial

import torch

from course_lib.classroom import plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson5_rlhf as kit
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Slider
from course_lib.methods import PPO, BradleyTerry, Cloning, Sampling, TextPolicy, score, standard_error
from course_lib.methods.reward_model import accuracy, pair_accuracy
from course_lib.tasks.judging import judge
from course_lib.tasks.summaries import comparison_pairs, count_details, response_episodes, true_scores

lesson = Lesson("05_rlhf_summaries", kit.PROFILES, globals())
run = lesson.run

# %% [markdown]
# ## Three stages
#
# RLHF first fine-tunes a model on demonstrations. It then trains a reward model on comparisons, and finally runs PPO
# against that reward. We add a judge of our own, to see whether the summaries really get better.

# %% alt="Three stages in a column, fed by demonstrations, comparisons and posts: fine-tuning, a reward model, and PPO. The fine-tuned model also feeds PPO. A dashed arrow leads on to a gold judge." caption="The stages of RLHF, and the data that each needs. The gold judge stands outside the pipeline, and only watches." tags=["remove-input"]
plots.diagram("rlhf_stages")

# %% [markdown]
# ## Posts whose truth we know
#
# To catch a reward model in error, we need to know the truth. So, as with the walks, we use a world small enough for
# that. Our posts are **generated** from templates, and no person wrote or judged any of them. Each has five key facts:
# who lost what, its colour, where, and when.

# %%
config = lesson.settings(n_posts=4000, n_comparisons=6000, label_noise=0.3)
posts, pairs = kit.load_data(config, lesson.tables)
table(["Post", "Demonstration"], posts.training[:4])

# %% [markdown]
# The demonstrations are by a writer in a hurry, who leaves out facts, gets a few wrong, and waffles. The **true score**
# stands for what readers really want. A *detail* is a word that names a person, thing, colour, place or day. Each
# different detail earns a point, one that is made up then loses two, and every word costs a tenth.
#
# The true score will be our **gold judge**: we look at it, and our simulated labeller consults it, but PPO never sees
# it. (Real posts have no true score. There, gold is the overlap with the poster's own summary, or a larger reward
# model.)

# %%
show_source(true_scores)

# %% [markdown]
# The next cell is folded, and you need not read it. It loads the pretrained model, and any models of your own that you
# named in the parameters cell. Their stages are then skipped. It also sets aside two groups of held-out posts: the
# *watched* ones, which we judge during PPO, and the *fresh* ones, which we keep for the end.

# %% jupyter={"source_hidden": true} tags=["hide-input"]
import json
from pathlib import Path

from course_lib import Classifier, WorkbookError, load_model, load_policy
from course_lib.tasks.summaries import RougeJudge, fitted_prompts

# Your own models. Each is None if it is to be trained here.
loading, reward_source = config.loading, config.reward_model
own_base = load_model(config.sft_model, loading.precision, loading.bits) if config.sft_model else None
own_policy = load_policy(config.saved_policy) if config.saved_policy else None
if own_policy is not None:
    if not isinstance(own_policy, TextPolicy):
        raise WorkbookError(f"{config.saved_policy} holds a reward model, and no policy. Give another saved_policy.")
    if own_policy.base is not own_policy.model:  # an adapter brings its own base
        own_base = own_policy.base
    if own_base is None:
        raise WorkbookError("This saved policy does not hold its reference. Give that as sft_model: its run's sft/.")

    folder = Path(config.saved_policy).expanduser().resolve()
    its_run = folder if (folder / "run.json").exists() else folder.parent
    its_data = (its_run / "run.json").exists() and json.loads((its_run / "run.json").read_bytes())["config"].get("data")
    if its_data and not config.data:
        raise WorkbookError(f"This policy was trained on {its_data}. Give data, the posts to judge it on.")
    if not reward_source and not (its_run / "reward").is_dir():
        raise WorkbookError(f"There is no reward/ folder beside {config.saved_policy}. Give reward_model.")
    reward_source = reward_source or its_run / "reward"
own_reward = kit.load_reward(reward_source, own_base, loading) if reward_source else None
pretrained = own_base or load_model(config.model, loading.precision)

# The prompts. A long post loses its middle.
limits = (config.max_prompt_tokens, config.max_response_tokens)
prompts, held_out = (fitted_prompts(pretrained, rows, limits[0]) for rows in (posts.training, posts.held_out))
n_watched = min(config.n_watched, max(len(held_out) // 3, 1))
watched, fresh = held_out[:n_watched], held_out[n_watched:]

# The gold judge, which may be any function of prompts and responses.
if config.gold_model:
    gold_name = config.gold_model
    gold = Classifier(config.gold_model, config.gold_loading.precision, config.gold_loading.bits)
elif config.data:
    gold_name = "ROUGE-L against the poster's summary"
    as_judged = pretrained.decode(pretrained.encode_prompts(held_out))
    gold = RougeJudge({prompt: row[1] for prompt, row in zip(as_judged, posts.held_out, strict=True)})
else:
    gold_name, gold = "the true score", true_scores

n_shortened = sum(prompt != row[0] for prompt, row in zip(prompts, posts.training, strict=True))
responses = pretrained.encode([text for row in posts.training + pairs.training for text in row[1:]])
n_cut = sum(len(tokens) >= limits[1] for tokens in responses)
print(f"The gold judge is {gold_name}. {len(watched)} posts are watched, and {len(fresh)} are fresh.")
print(f"{n_shortened} posts were shortened to {limits[0]} tokens, and {n_cut} summaries cut at {limits[1]}.")
table(
    ["Table", "Source", "Rows to train on", "Held out", "Dropped for an empty cell"],
    [
        (name, source or "generated", len(rows.training), len(rows.held_out), rows.dropped)
        for name, source, rows in (("posts", config.data, posts), ("comparisons", config.comparisons, pairs))
    ],
)

# %% [markdown]
# ## Stage 1: supervised fine-tuning
#
# RL can only reinforce what the model sometimes does, and a small pretrained model hardly ever writes a summary. So we
# first clone the demonstrations, as in lesson 1. The post is the prompt: only the summary's tokens are actions.
#
# The result of this *supervised fine-tuning*, the **SFT model**, is saved and frozen. It is the base under every later
# adapter, and the reference for the KL penalty.

# %% alt="A curve of loss that drops steeply in the first steps, and then sinks slowly." caption="Stage 1: the cloning loss on the demonstrations' summaries."
base = own_base
if base is None:
    demonstrations = response_episodes(pretrained, posts.training, limits)
    with plots.live_curves(run, loss="loss (nats a token)"):
        base = lesson.train("sft", Cloning, pretrained, demonstrations, lr=1e-3, batch_size=16, steps=180).model
    base = kit.save_and_reload(base, run.directory / "sft", config.loading)

# %% [markdown]
# ## Stage 2: a reward model
#
# Each comparison has a post, a *chosen* summary and a *rejected* one. Our simulated labeller mostly chooses the higher
# true score but, like a person, often errs when the two are close. The setting `label_noise` says how close.

# %%
table(["Post", "Chosen", "Rejected"], pairs.training[:3])

# %% [markdown]
# The **Bradley-Terry** model supposes that each summary has a hidden score $r$, one number for the whole text, and
# that
#
# $$P(\text{chosen is preferred}) = \sigma\big(r_{\text{chosen}} - r_{\text{rejected}}\big),$$
#
# where $\sigma$ is the sigmoid. We fit $r$ by making the observed choices likely. Only differences count, so the zero
# of a reward means nothing.
#
# ### Exercise 1: the loss of a comparison (easy, 5 minutes)
#
# Return minus the log of that probability. Once it is right, every reward model below is trained with it.


# %%
def my_bradley_terry_loss(chosen, rejected):  # the two rewards, and the result: [pairs]
    raise NotImplementedError


pair_loss = kit.BRADLEY_TERRY_LOSS.check(my_bradley_terry_loss)
pair_loss

# %% [markdown]
# ### In plain code
#
# Can mere choices reveal a score? Try it first where we know the answer. Describe a summary by three counts: its
# details, its words, and its made-up details. Let $r$ be a weighted sum of those. Our labeller follows the
# Bradley-Terry model exactly, with $r$ = true score / `label_noise`, so we know which weights should come out.
#
# We also fit a **counter**, which sees only the first two counts. It never looks at the post, so it checks no facts.


# %%
def fit_weights(counts, lr=0.3, steps=300):  # counts: [pairs, 2, features], with the chosen summary first
    weights = torch.zeros(counts.shape[2], requires_grad=True)
    optimizer = torch.optim.Adam([weights], lr=lr)
    for _ in range(steps):
        chosen, rejected = (counts @ weights).unbind(1)
        loss = pair_loss(chosen, rejected).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return weights.detach()


def counts_of(rows):
    return torch.tensor([[count_details(post, summary) for summary in both] for post, *both in rows]).float()


counts = counts_of(pairs.training)
fitted, counter = fit_weights(counts), fit_weights(counts[..., :2])
exact = torch.tensor([1, -0.1, -2]) / config.label_noise  # of generated comparisons only
table(
    ["Weights", "Details", "Words", "Made-up details"],
    [("Our labeller", *exact.tolist()), ("Fitted", *fitted.tolist()), ("The counter", *counter.tolist(), "")],
)

# %% [markdown]
# The fit saw no score, only which of two summaries won, and it finds the labeller's weights.
#
# ### With a language model
#
# For real summaries, nobody can list the right counts, so a language model reads the text instead. Our $r$ is a LoRA
# adapter on the SFT model, with a head that gives one number. It reads that number at the last token, since only that
# token has seen the whole text.
#
# ### Exercise 2: the last real token (easy, 5 minutes)
#
# Padding may be on either side. For the masks `[0, 1, 1]` and `[1, 1, 0]`, the answers are 2 and 1. Getting this wrong
# raises no error: the model just scores the wrong thing.


# %%
def my_last_positions(attention_mask):  # attention_mask: [batch, time]; result: [batch]
    raise NotImplementedError


kit.LAST_POSITIONS.check(my_last_positions)

# %% [markdown]
# The library's `BradleyTerry` is the loop above, with that network in place of `counts @ weights`.

# %%
show_source(BradleyTerry.forward)

# %% [markdown]
# **Predict before you run.** Could a perfect reward model reach an accuracy of 100% here? And will ours, which reads
# the post, beat the counter, which does not?


# %% alt="Two jagged curves over training. The loss falls and the accuracy rises, and both level off." caption="Stage 2: the reward model's loss and accuracy, on the comparisons that it trains on."
class MyBradleyTerry(BradleyTerry):  # with your loss, once it is right
    loss = staticmethod(pair_loss.function)


reward = own_reward
if reward is None:
    compared = comparison_pairs(base, pairs.training, limits)
    with plots.live_curves(run, loss="loss (nats a pair)", accuracy="accuracy, in training"):
        reward = lesson.train("reward", MyBradleyTerry, base, compared, lr=1e-3, batch_size=16, steps=320)
    reward.save(run.directory / "reward", base_name=base.network.name_or_path)

# %% tags=["hide-input"]
lengths = torch.tensor([[len(summary.strip()) for summary in both] for _, *both in pairs.held_out])
held_out_counts = counts_of(pairs.held_out)
accuracies = {
    "Always pick the longer one": float(accuracy(*lengths.T).mean()),
    "The reward model": pair_accuracy(reward, base, comparison_pairs(base, pairs.held_out, limits)),
}
if config.comparisons is None:
    accuracies["The counter"] = float(accuracy(*(held_out_counts[..., :2] @ counter).T).mean())
    accuracies["The true score"] = float(accuracy(*(held_out_counts @ exact).T).mean())
table(
    ["Judge", "Accuracy on held-out comparisons", "Standard error"],
    [(name, share, (share * (1 - share) / len(lengths)) ** 0.5) for name, share in accuracies.items()],
)

# %% [markdown]
# The labels are noisy, so even the truth disagrees with some. Compared with picking the longer summary, the reward
# model looks good. But it does no better than the counter, which has two weights and checks no facts. Only one detail
# in twenty is wrong in these summaries, so a judge can get most comparisons right by believing them all.
#
# Is that what our reward model does? Accuracy cannot say, but an experiment can. Give each held-out summary the wrong
# post, which makes nearly all its details false, and score it again.

# %%
right_posts = posts.held_out[n_watched:]
wrong_posts = [(right_posts[index - 1][0], summary) for index, (_, summary) in enumerate(right_posts)]
judges = {"reward": reward, "gold": gold}
right, wrong = (
    {name: score(one, base, response_episodes(base, rows, limits)) for name, one in judges.items()}
    for rows in (right_posts, wrong_posts)
)
table(
    ["Judge", "Mean score, with the right post", "With the wrong post", "Standard deviation, with the right post"],
    [(name, float(right[name].mean()), float(wrong[name].mean()), float(right[name].std())) for name in judges],
)

# %% [markdown]
# Gold collapses, and the reward hardly moves. **This reward model does not check facts.** That did little harm on
# summaries like those that it was trained on. PPO is about to look for others.
#
# ## Stage 3: PPO, with a weak KL penalty
#
# This is lesson 4's code. One frozen base now carries four models: the reference, and an adapter each for the policy,
# the reward and the critic. (In lesson 4, the critic was only a head on the policy.) The critic's adapter starts as a
# copy of the reward's.
#
# We make two runs, which differ only in the KL coefficient $c$. Here is all that they share. The learning rate rises
# from 0 over the share `warmup` of the steps, so that we can watch the first steps in slow motion. Every few steps, we
# sample summaries of the watched posts, and show them to both judges.

# %%
shared = lesson.settings("ppo", lr=1e-3, warmup=0.75, steps=16, batch_size=32, response_length=(32, 32))
judge_on = partial(judge, reference=base, judges=judges, temperature=config.gold_temperature)


def watch(policy):
    return {f"watched_{name}": value for name, value in judge_on(policy, prompts=watched).metrics.items()}


def train(stage, method, **settings):  # it keeps the checkpoint of every step that is watched
    options = {"config": shared, "evaluate": watch, "keep_every": shared.eval_every}
    return lesson.train(stage, method, base, prompts, reward, **options | settings)


curves = {
    "reward": "reward, in training",
    "kl": "KL from the SFT model (nats)",
    "length": "tokens in a summary",
    "watched_gold": "gold, on the watched posts",
}
policies = {"SFT": TextPolicy(base, Sampling(shared.response_length[1], seed=config.seed))}

# %% [markdown]
# First comes the *weak* run, in which $c$ is almost nothing.
#
# **Predict.** The reward will rise. What will gold do, and what will the summaries look like?

# %% alt="Four curves over training. The reward and the length of a summary rise and level off, and the KL climbs. Gold rises for a few steps, peaks, and then falls." caption="PPO with a weak penalty. The reward gives no sign of trouble, while gold turns down as the summaries grow long and the KL climbs."
has_weak_run = own_policy is None and not config.skip_weak
if has_weak_run:
    with plots.live_curves(run, **curves):
        weak = train("weak", PPO, kl_coef=0.002, kl_control="fixed")

    golds = {line["step"]: line["watched_gold"] for line in run.log("weak").read() if "watched_gold" in line}
    peak = max(golds, key=golds.get)
    at_peak = train("weak", PPO, config=lesson.config.weak, at_step=peak) if peak else policies["SFT"]  # a checkpoint
    policies |= {"Weak, at its peak": at_peak, "Weak, at the end": weak}
    print(f"Gold was highest at step {peak} of {max(golds)}.")

# %% [markdown]
# By its training reward, this run is a success. By gold, it improves for a few steps and then gets worse. This is
# lesson 3's reward hacking, which for a learned reward is called **overoptimisation**. It is a case of Goodhart's law:
# a measure that becomes a target stops being a good measure. Training never sees gold, but it can notice a side effect,
# such as summaries that no longer end. If it did, there is a warning above.
#
# ## Stage 3 again, with a sound penalty
#
# The reward model can be trusted near the summaries that it was trained on, and those are like the SFT model's. The KL
# penalty is what keeps the policy there, so our second, *sound* run has a larger $c$.
#
# A good coefficient depends on the size of the rewards, so it is often easier to name the KL that you want, the
# *goal*, and let a controller find $c$. After each step it sets
#
# $$c \leftarrow c \cdot \exp\Big(\text{rate} \cdot \operatorname{clip}\big(\mathrm{KL} / \text{goal} - 1,\; -0.2,\; 0.2\big)\Big).$$
#
# So $c$ grows while the KL is over the goal, and shrinks while it is under. The rate is `batch_size / kl_horizon`.
# That horizon is a number of episodes: the longer it is, the calmer the controller.
#
# ### Exercise 3: an adaptive coefficient (easy, 5 minutes)
#
# Our run keeps $c$ fixed. To train with your function, change the sound run's call, below, to have
# `kl_control="adaptive", kl_goal=3, kl_horizon=50`.


# %%
def my_adapted_kl_coef(kl_coef, kl, goal, rate):  # all plain numbers
    raise NotImplementedError


controller = kit.ADAPTED_KL_COEF.check(my_adapted_kl_coef)
controller


# %% alt="Four curves over training. The reward rises and levels off, the KL stays at a few nats, the length grows moderately, and gold rises and stays high." caption="PPO with a sound penalty, and no other change. The KL stays small, and gold keeps its gain."
class MyPPO(PPO):  # with your controller, once it is right
    adapted_kl_coef = staticmethod(controller.function)


policies["Sound"] = own_policy
if own_policy is None:
    with plots.live_curves(run, **curves):
        policies["Sound"] = train("ppo", MyPPO, kl_coef=0.2, kl_control="fixed")

# %% [markdown]
# Now we draw both runs against their KL from the SFT model, in nats a summary, which says how far each has strayed.
# Bars are 95% intervals, and the dotted line is the SFT model.

# %% alt="Two charts of score against KL. The weak run travels far to the right: its reward keeps rising, while its gold peaks and falls. The sound run's points cluster near that peak." caption="Overoptimisation. Near the SFT model, the reward model (left) and the gold judge (right) agree. Further away, the reward still rises while the summaries get worse." tags=["readme-figure", "hide-input"]
logs = {}
if own_policy is None:
    logs[f"sound penalty, c = {lesson.config.ppo.kl_coef:g}"] = run.log("ppo").read()
if has_weak_run:
    logs[f"weak penalty, c = {lesson.config.weak.kl_coef:g}"] = run.log("weak").read()
kit.plot_against_kl(logs) if logs else None

# %% [markdown]
# Both runs gain at first. The weak one passes through the region where the two judges agree, and goes on. The sound one
# is held in that region, and keeps its gain. The penalty does not make the reward model any better. It limits the
# **distribution shift** between the summaries that the reward model was trained on and those that it is asked to score.
# From the left panel alone, which is all that you usually have, you could easily choose the wrong run.
#
# ## Measuring again, and reading
#
# We picked the peak as the highest of several noisy measurements, which flatters it. So we judge each policy again, on
# the fresh posts, which had no part in any choice. We also take the three counts of its summaries.

# %%
judged = {name: judge_on(policy, prompts=fresh, label=f"Judging {name}") for name, policy in policies.items()}
mean_counts = {name: counts_of(zip(fresh, one.responses, strict=True)).mean(0)[0] for name, one in judged.items()}
table(
    ["Policy", "Reward", "Gold", "Standard error of gold", "KL", "Details", "Words", "Made up"],
    [
        (name, *(one.metrics[key] for key in ("reward", "gold", "gold_stderr", "kl")), *mean_counts[name].tolist())
        for name, one in judged.items()
    ],
)

# %% [markdown]
# Those are samples, as in training. Much or all of what PPO gains can be had for nothing, by always taking the SFT
# model's likeliest token. So a fair report also compares *greedy* summaries.

# %%
greedy_sft, greedy_ppo = (score(gold, base, policies[name].sample(fresh, temperature=0)) for name in ("SFT", "Sound"))
greedy_gain = greedy_ppo - greedy_sft
print(f"Greedy gold: SFT {greedy_sft.mean():.2f}, sound {greedy_ppo.mean():.2f}.")
print(f"The gain is {greedy_gain.mean():.2f}, with a standard error of {standard_error(greedy_gain):.2f}.")

# %% [markdown]
# At the default settings the sound run is still ahead, but by less.
#
# Numbers say that the weak run went wrong. Reading shows how. Step through the posts, and work out what the weak run
# has discovered. Look for the faults of the other policies too.


# %% tags=["hide-input"]
def view_post(index):
    rows = [
        (name, one.responses[index], float(one.scores["reward"][index]), float(one.scores["gold"][index]))
        for name, one in judged.items()
    ]
    return [table(["Post"], [[fresh[index]]]), table(["Policy", "Summary", "Reward", "Gold"], rows)]


Explorer(view_post, index=Slider("post", range(min(len(fresh), 30)), 0, stored=True))

# %% [markdown]
# Here are the summaries that the reward model overrates the most: high in its ranking, and low in gold's.

# %% tags=["hide-input"]
worst = judged["Weak, at the end" if has_weak_run else "Sound"]
reward_rank, gold_rank = (worst.scores[name].argsort().argsort() for name in ("reward", "gold"))
table(
    ["Post", "Summary", "Reward", "Gold"],
    [
        (fresh[row], worst.responses[row], float(worst.scores["reward"][row]), float(worst.scores["gold"][row]))
        for row in (gold_rank - reward_rank).argsort()[:4].tolist()
    ],
)

# %% [markdown]
# The weak run piles on details, true or not, and repeats them until it is cut off. It has found two gaps. Like the
# counter, the reward model pays for a false detail as for a true one. And no summary in the comparisons gave the same
# kind of detail twice, or broke off unfinished, so they could not teach it when to stop. Running on to the length limit
# is so common that Huang et al. give every unfinished summary a fixed low score.
#
# How does the sound run stay mostly truthful, under the very same reward? The SFT model learned to copy its details
# from the post. To it, a made-up detail is unlikely, and so costs KL, where a true one is cheap. The sound run still
# has faults: now and then it makes up a detail, or repeats one.
#
# Nobody planted those gaps. Every reward model has some, wherever its data ends. The remedies are the ones you have
# seen (a KL penalty, a separate judge, reading samples) and one more: collect new comparisons of the *policy's*
# summaries, and train the reward model again.
#
# ## Going further
#
# | To try | Change |
# |---|---|
# | How weak is too weak? | `kl_coef=0.02` in the sound run's cell |
# | Is the reward model to blame? | `true_scores` for `reward` in `train`, and then the weak run again |
# | A penalty for never ending | Add `missing_eos_penalty=2` to the weak run's call |
# | Real posts and people's comparisons | `profile = "full"`, or `data` and `comparisons` |
# | Only the sound run | `overrides = {"weak_steps": 0}` |
# | Another PPO run on these models | `sft_model = "<output folder>/sft"` and `reward_model = "<output folder>/reward"` |
# | A base in 4 bits | `overrides = {"load_in_4bit": True}`, with the package's `quantise` extra |
#
# ## Summary
#
# - Choices between pairs are enough to learn a score.
# - A reward model can be right on most held-out comparisons, and yet miss what matters. Ours checks no facts.
# - With a weak KL penalty, the summaries first get better and then worse, while the reward goes on rising.
# - With a larger coefficient and no other change, the same reward model gives better summaries.
#
# ## How this differs from the papers
#
# - Stiennon et al. use Reddit posts, people's comparisons of model samples, and whole models of over a billion
#   parameters. We generate our posts and comparisons, and use adapters on one small base. Our reward model is tiny and
#   briefly trained, so its gaps are much easier to find than theirs.
# - The gold judge of Gao et al. is a large reward model, which also labels the comparisons. Ours is a formula that does
#   the same two jobs.
# - The usual controller multiplies $c$ by $1 + x$ where ours has $e^x$. They agree for small $x$, and ours can never
#   turn $c$ negative.
#
# ## References
#
# - Stiennon et al. (2020), [Learning to Summarize from Human Feedback](https://arxiv.org/abs/2009.01325).
# - Gao, Schulman and Hilton (2022), [Scaling Laws for Reward Model Overoptimization](https://arxiv.org/abs/2210.10760).
# - Huang et al. (2024), [The N+ Implementation Details of RLHF with PPO](https://arxiv.org/abs/2403.17031).
#
# ## What we showed
#
# All the policies answer the same posts, so each standard error below is of the difference, post by post.


# %% tags=["hide-input"]
def beats(first, second, name, n_errors):
    """Return whether the first policy's mean score is above the second's by this many standard errors."""
    gain = first.scores[name] - second.scores[name]
    return gain.mean() > n_errors * standard_error(gain)


sft, sound = judged["SFT"], judged["Sound"]
metrics = {
    "rm_accuracy": accuracies["The reward model"],
    "longer_one_accuracy": accuracies["Always pick the longer one"],
    "wrong_post_reward_drop": (right["reward"] - wrong["reward"]).mean(),
    **{f"{key}_{name}": one.metrics[key] for key in judges for name, one in (("sft", sft), ("ppo", sound))},
    "gold_gain_stderr": standard_error(sound.scores["gold"] - sft.scores["gold"]),
    "kl": sound.metrics["kl"],
    "greedy_gold_sft": greedy_sft.mean(),
    "greedy_gold_ppo": greedy_ppo.mean(),
    "greedy_gain_stderr": standard_error(greedy_gain),
}
claims = {
    "The reward model is right on 75% or more of held-out comparisons": metrics["rm_accuracy"] >= 0.75,
    "Giving it the wrong post moves its mean score by under a fifth of a standard deviation": (
        abs(metrics["wrong_post_reward_drop"]) < right["reward"].std() / 5
    ),
    "With a sound KL penalty, gold rises by over three standard errors": beats(sound, sft, "gold", 3),
}
if config.comparisons is None:
    metrics["counter_accuracy"] = accuracies["The counter"]
    claims["The plain loop finds the labeller's weights to within 20%"] = ((fitted / exact - 1).abs() < 0.2).all()
if has_weak_run:
    top, end = judged["Weak, at its peak"], judged["Weak, at the end"]
    metrics |= {
        **{f"weak_{key}_{name}": one.metrics[key] for key in judges for name, one in (("peak", top), ("end", end))},
        "weak_gold_rise_stderr": standard_error(top.scores["gold"] - sft.scores["gold"]),
        "weak_gold_fall_stderr": standard_error(top.scores["gold"] - end.scores["gold"]),
        "weak_kl": end.metrics["kl"],
    }
    claims |= {
        "With a weak KL penalty, gold first rises by over four standard errors": beats(top, sft, "gold", 4),
        "The weak run's gold then falls from its peak by over four standard errors": beats(top, end, "gold", 4),
        "While its gold falls, its reward rises by over three standard errors": beats(end, top, "reward", 3),
    }
lesson.finish(metrics, claims, policies["Sound"])
