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
# # 5. RLHF: a learned reward, and how it gets exploited
#
# **When the reward is itself a learned model, what happens if we optimise it as hard as we can?**
#
# Nobody can write down a function for "a good summary". But people can say which of two summaries is better.
# *Reinforcement learning from human feedback* (RLHF) turns such comparisons into a reward, in three stages:
#
# ```
#  demonstrations            comparisons                prompts
#        │                        │                        │
#        ▼                        ▼                        ▼
#  1. fine-tuning  ──────▶  2. reward model  ──────▶    3. PPO    ──────▶  a gold judge, never trained against
# ```
#
# By the end you will be able to
#
# - run the whole pipeline, on our data or on yours;
# - train a reward model on comparisons, and say what its accuracy does not promise;
# - recognise a policy that is exploiting its reward model, and hold it back.
#
# Running it all takes 6 to 8 minutes on two cores, and 3 GB. It downloads a model of 14M parameters.
# Reading, with the exercises, takes about an hour.
#
# Open it in [Colab](https://colab.research.google.com/github/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/05_rlhf_summaries.ipynb) or [Kaggle](https://kaggle.com/kernels/welcome?src=https://github.com/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/05_rlhf_summaries.ipynb).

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
encoding = None  # of your text files, such as "cp1251"; None finds it out

# %%
import torch  # noqa: F401  (for your answers)

from course_lib.classroom import plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson5_rlhf as kit
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Slider

lesson = Lesson(
    "05_rlhf_summaries", kit.PROFILES, profile, seed, num_processes, output_dir, resume, overrides,
    edition=2, model=model, data=data, comparisons=comparisons, sft_model=sft_model, reward_model=reward_model,
    gold_model=gold_model, saved_policy=saved_policy, encoding=encoding,
)  # fmt: skip
config, run = lesson.config, lesson.run

# %% [markdown]
# ## Posts whose truth we know
#
# To catch a reward model in error, we need to know the truth. So, as with the walks, we use a world small enough for
# that. Our posts are **generated** from templates, and no person wrote or judged any of them. Each has five key facts:
# who lost what, its colour, where, and when.

# %%
summaries = kit.load_data(config, lesson.tables)
table(["Table", "Source", "Rows to train on", "Held out", "Dropped for an empty cell"], summaries.report)

# %%
table(["Post", "Demonstration"], summaries.posts[:4])

# %% [markdown]
# The demonstrations are by a writer in a hurry, who leaves out facts, gets a few wrong, and waffles. The **true score**
# stands for what readers really want. It will be our **gold judge**: we look at it, and our simulated labeller consults
# it, but PPO never sees it. (Real posts have no true score. There, gold is the overlap with the poster's own summary,
# or a larger reward model.)

# %%
from course_lib.tasks.summaries import WORD_COST, true_score, true_scores

print(f"WORD_COST = {WORD_COST}")
show_source(true_score)

# %% [markdown]
# Anything that you brought is loaded now, so that a mistake in it shows before any training.

# %%
from course_lib.core.pretrained import load_language_model
from course_lib.tasks.summaries import comparison_pairs, fitted_prompts, longer_one_accuracy, response_episodes

base, saved = kit.brought_base(config)
pretrained = base or load_language_model(config.model, config.loading.precision)
reward = kit.brought_reward(config, pretrained, is_final=base is not None)
gold_name, gold = kit.gold_judge(config, summaries, pretrained)  # or any function of prompts and responses

limits = (config.max_prompt_tokens, config.max_response_tokens)
prompts, watched, fresh = (
    fitted_prompts(pretrained, rows, limits[0]) for rows in (summaries.posts, summaries.watched, summaries.fresh)
)
shortened = sum(prompt != row[0] for prompt, row in zip(prompts, summaries.posts, strict=True))
print(f"The gold judge is {gold_name}. {shortened} of {len(prompts)} posts were shortened to {limits[0]} tokens.")
responses = [text for row in summaries.posts + summaries.comparisons.training for text in row[1:]]
cut = sum(len(tokens) >= limits[1] for tokens in pretrained.encode(responses))
print(f"{cut} of {len(responses)} demonstrations and compared summaries are cut at {limits[1]} tokens.")

# %% [markdown]
# ## Stage 1: supervised fine-tuning
#
# RL can only reinforce what the model sometimes does, and a small pretrained model never writes a summary. So we first
# clone the demonstrations, as in lesson 1. The post is the prompt: only the summary's tokens are actions.
#
# The result of this *supervised fine-tuning*, the **SFT model**, is saved and frozen. It is the base under every later
# adapter, and the reference for the KL penalty.

# %%
from course_lib.methods.cloning import fit_cloning

if base is None:
    with plots.live_curves(run, loss="loss (nats a token)"):
        tuned = fit_cloning(
            pretrained,
            response_episodes(pretrained, summaries.posts, limits),
            config.sft,
            run,
            stage="sft",
            seed=config.seed,
        )
    base = kit.store_and_reopen(tuned, run.directory / "sft", config)
    del tuned
del pretrained

# %% [markdown]
# ## Stage 2: a reward model
#
# Each comparison has a post, a *chosen* summary and a *rejected* one. Our simulated labeller mostly chooses the higher
# true score but, like a person, often errs when the two are close.

# %%
table(["Post", "Chosen", "Rejected"], summaries.comparisons.training[:3])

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
# Return minus the log of that probability. Once it is right, the reward model is trained with it.


# %%
def my_bradley_terry_loss(chosen, rejected):  # the two rewards, and the result: [pairs]
    raise NotImplementedError


pair_loss = kit.BRADLEY_TERRY_LOSS.check(my_bradley_terry_loss)
pair_loss

# %% [markdown]
# Our $r$ is a LoRA adapter on the SFT model, with a head that gives one number. It reads that number at the last token,
# since only that token has seen the whole text.
#
# ### Exercise 2: the last real token (easy, 5 minutes)
#
# Padding may be on either side. For the masks `[0, 1, 1]` and `[1, 1, 0]`, the answers are 2 and 1. Getting this wrong
# raises no error: the model just scores the wrong thing.


# %%
def my_last_positions(attention_mask):  # attention_mask: [batch, time]; result: [batch]
    raise NotImplementedError


kit.LAST_POSITIONS.check(my_last_positions)

# %%
from course_lib.methods.reward_model import BradleyTerry, pair_accuracy

show_source(BradleyTerry.forward)

# %% [markdown]
# **Predict before you run.** Could a perfect reward model reach an accuracy of 100% here?


# %%
class MyBradleyTerry(BradleyTerry):  # with your loss, once it is right
    loss = staticmethod(pair_loss.function)


held_out_pairs = comparison_pairs(base, summaries.comparisons.held_out, limits)
if reward is None:
    with plots.live_curves(run, loss="loss (nats a pair)", held_out_accuracy="held-out accuracy"):
        reward = MyBradleyTerry(
            base,
            comparison_pairs(base, summaries.comparisons.training, limits),
            config.reward,
            seed=config.seed,
            held_out=held_out_pairs,
        ).fit(run)
    reward.save(run.directory / "reward", base_name=base.network.name_or_path)

rm_accuracy, longer_accuracy = (
    pair_accuracy(reward, base, held_out_pairs),
    longer_one_accuracy(summaries.comparisons.held_out),
)
accuracies = {"Always pick the longer one": longer_accuracy, "The reward model": rm_accuracy}
if config.comparisons is None:
    accuracies["The true score itself"] = pair_accuracy(true_scores, base, held_out_pairs)
table(["Judge", "Accuracy on held-out comparisons"], accuracies.items())

# %% [markdown]
# The labels are noisy, so even the truth disagrees with some. The reward model is well ahead of a crude rule, and looks
# trustworthy. But notice what was tested: summaries like those that it was trained on. PPO is about to look for others.
#
# ## Stage 3: PPO, with a weak KL penalty
#
# This is lesson 4's code. One frozen base now carries four models: the reference, and an adapter each for the policy,
# the reward and the critic. (In lesson 4, the critic was only a head on the policy.) The critic's adapter starts as a
# copy of the reward's.
#
# First comes the *weak* run, in which the KL coefficient $c$ is almost nothing. Its learning rate rises from 0,
# so that we can watch its first steps in slow motion, and on average it is about that of the next run. Every few steps,
# we sample the policy's summaries of some held-out posts, and show them to both judges: the reward model and gold.
#
# **Predict.** The reward will rise. What will gold do?

# %%
from functools import partial

from course_lib.methods.evaluation import standard_error
from course_lib.methods.ppo import PPO
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.tasks.judging import judge

judge_on = partial(judge, reference=base, judges={"reward": reward, "gold": gold}, temperature=config.gold_temperature)


def watch(policy):
    return {f"watched_{name}": value for name, value in judge_on(policy, prompts=watched).metrics.items()}


def train(settings, stage="ppo", at_step=None, method=PPO):
    return method(base, prompts, reward, settings, seed=config.seed, evaluate=watch).fit(run, stage, at_step)


curves = {
    "reward": "reward, in training",
    "kl": "KL from the SFT model (nats)",
    "length": "tokens in a summary",
    "watched_gold": "gold, on held-out posts",
}
logs, policies = {}, {"SFT": TextPolicy(base, Sampling(config.ppo.response_length[1], seed=config.seed))}

has_weak_run = saved is None and config.weak_steps > 0
if has_weak_run:
    often = max(config.ppo.eval_every // 2, 1)
    slow_start = {"warmup": 0.9, "lr": 2 * config.ppo.lr}
    closely = {"eval_every": often, "checkpoint_every": often, "keep_checkpoints": config.weak_steps}
    weak = config.ppo.updated(
        {"kl_coef": config.weak_kl_coef, "kl_control": "fixed", "steps": config.weak_steps, **slow_start, **closely}
    )
    with plots.live_curves(run, **curves):
        at_the_end = train(weak, stage="weak-penalty")
    log = logs[f"weak penalty, c = {weak.kl_coef:g}"] = run.log("weak-penalty").read()
    golds = {record["step"]: record["watched_gold"] for record in log if "watched_gold" in record}
    peak = max(golds, key=golds.get)
    policies["Weak, at its peak"] = train(weak, stage="weak-penalty", at_step=peak) if peak else policies["SFT"]
    policies["Weak, at the end"] = at_the_end
    print(f"Gold was highest at step {peak} of {weak.steps}.")

# %% [markdown]
# By its training reward, this run is a success throughout. By gold, it improves for a few steps and then gets worse.
# This is lesson 3's reward hacking, which for a learned reward is called **overoptimisation**. It is a case of
# Goodhart's law: a measure that becomes a target stops being a good measure. Training never sees gold, but it can
# notice a side effect, such as summaries that no longer end. If it did, there is a warning above.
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
# Our short run keeps $c$ fixed. To train with your function, set `overrides = {"kl_control": "adaptive", "kl_goal": 3,
# "kl_horizon": 50}`.


# %%
def my_adapted_kl_coef(kl_coef, kl, goal, rate):  # all plain numbers
    raise NotImplementedError


controller = kit.ADAPTED_KL_COEF.check(my_adapted_kl_coef)
controller


# %%
class MyPPO(PPO):
    adapted_kl_coef = staticmethod(controller.function)


if saved is None:
    with plots.live_curves(run, **curves):
        policies["PPO"] = train(config.ppo, method=MyPPO)
    logs[f"sound penalty, c = {config.ppo.kl_coef:g}"] = run.log("ppo").read()
else:
    policies["PPO"] = saved

# %% [markdown]
# Two runs can move at very different speeds, so we compare them by their KL from the reference, and not by steps. Bars
# are 95% intervals, and the dotted line is the SFT model.

# %% tags=["readme-figure"]
kit.plot_against_kl(logs) if logs else None

# %% [markdown]
# Both runs gain at first. The weak one passes through the region where the two judges agree, and goes on. The sound one
# is held in that region, and keeps learning there, so at the same KL it ends up with more gold. The penalty does not
# make the reward model any better. It limits the **distribution shift** between the summaries that the reward model was
# trained on and those that it is asked to score. From the left panel alone, which is all that you usually have, you
# would choose the wrong run.
#
# ## Measuring again, and reading
#
# We picked the peak as the highest of several noisy measurements, which flatters it. So we judge each policy again, on
# fresh posts that had no part in any choice.

# %%
judged = {name: judge_on(policy, prompts=fresh, label=f"Judging {name}") for name, policy in policies.items()}
table(
    ["Policy", "Reward", "Gold", "Standard error of gold", "KL"],
    [
        (name, *(result.metrics[key] for key in ("reward", "gold", "gold_stderr", "kl")))
        for name, result in judged.items()
    ],
)

# %% [markdown]
# Those are samples, as in training. Part of what PPO gains can be had for nothing, by always taking the likeliest
# token. So a fair report also compares *greedy* summaries.

# %%
greedy = {name: judge_on(policies[name], prompts=fresh, temperature=0).scores["gold"] for name in ("SFT", "PPO")}
greedy_gain = greedy["PPO"] - greedy["SFT"]
print(
    f"Greedy gold: SFT {greedy['SFT'].mean():.2f}, PPO {greedy['PPO'].mean():.2f}; the gain is {greedy_gain.mean():.2f} ± {standard_error(greedy_gain):.2f}."
)

# %% [markdown]
# Numbers say that the weak run went wrong. Only reading says what. Step through the posts, and work out what the weak
# run has discovered.


# %%
def view_post(index):
    rows = [
        (name, one.responses[index], float(one.scores["reward"][index]), float(one.scores["gold"][index]))
        for name, one in judged.items()
    ]
    return [table(["Post"], [[fresh[index]]]), table(["Policy", "Summary", "Reward", "Gold"], rows)]


Explorer(view_post, index=Slider("post", range(min(len(fresh), 30)), min(len(fresh) - 1, 1), stored=True))

# %% [markdown]
# Here are the summaries on which the two judges disagree the most.

# %%
from course_lib.methods.ppo import whiten

worst = judged["Weak, at the end" if has_weak_run else "PPO"]
rows = (whiten(worst.scores["gold"]) - whiten(worst.scores["reward"])).argsort()[:4].tolist()
table(
    ["Post", "Summary", "Reward", "Gold"],
    [
        (fresh[row], worst.responses[row], *(float(worst.scores[key][row]) for key in ("reward", "gold")))
        for row in rows
    ],
)

# %% [markdown]
# In the comparisons, a summary with more details was nearly always better. None ever gave the same kind of detail
# twice, and none broke off unfinished. So the reward model had no reason to learn when to stop, and PPO found the gap:
# pile on details, true or not, with some seeds right up to the length limit. That last trick is so common that Huang et
# al. give every unfinished summary a fixed low score.
#
# Nobody planted that fault. Every reward model has such gaps, wherever its data ends. The remedies are the ones you
# have seen (a KL penalty, a separate judge, reading samples) and one more: collect new comparisons of the *policy's*
# summaries, and train the reward model again.
#
# ## Going further
#
# | To try | Set |
# |---|---|
# | Real posts and people's comparisons | `profile = "full"`, or `data` and `comparisons` |
# | Only the sound run | `overrides = {"weak_steps": 0}` |
# | A penalty for never ending | `overrides = {"missing_eos_penalty": 2}` |
# | Another PPO run on these models | `sft_model = "<output folder>/sft"` and `reward_model = "<output folder>/reward"` |
# | A base in 4 bits | `overrides = {"load_in_4bit": True}`, with the package's `quantise` extra |
#
# ## How this differs from the papers
#
# - Stiennon et al. use Reddit posts, people's comparisons of model samples, and whole models of over a billion
#   parameters. We generate our posts and comparisons, and use adapters on one small base.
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

# %%
sft, ppo = judged["SFT"], judged["PPO"]
gain = ppo.scores["gold"] - sft.scores["gold"]
metrics = {
    "rm_accuracy": rm_accuracy,
    "longer_one_accuracy": longer_accuracy,
    **{f"{key}_{name}": one.metrics[key] for key in ("gold", "reward") for name, one in (("sft", sft), ("ppo", ppo))},
    "gold_gain_stderr": standard_error(gain),
    "kl": ppo.metrics["kl"],
    "greedy_gold_sft": greedy["SFT"].mean(),
    "greedy_gold_ppo": greedy["PPO"].mean(),
    "greedy_gain_stderr": standard_error(greedy_gain),
}
claims = {
    "The reward model is right on 75% or more of held-out comparisons": rm_accuracy >= 0.75,
    "With a sound penalty, gold rises by more than three standard errors": gain.mean() > 3 * standard_error(gain),
}
if has_weak_run:
    top, end = judged["Weak, at its peak"], judged["Weak, at the end"]
    rise, fall = (top.scores["gold"] - one.scores["gold"] for one in (sft, end))
    metrics |= {
        f"weak_{key}_{name}": one.metrics[key]
        for key in ("gold", "reward")
        for name, one in (("peak", top), ("end", end))
    }
    metrics |= {"weak_gold_rise_stderr": standard_error(rise), "weak_gold_fall_stderr": standard_error(fall)}
    metrics["weak_kl"] = end.metrics["kl"]
    claims["With a weak one, gold first rises by over four standard errors"] = rise.mean() > 4 * standard_error(rise)
    claims["It then falls from its peak by over four standard errors"] = fall.mean() > 4 * standard_error(fall)
    claims["And meanwhile the reward rises"] = end.metrics["reward"] > top.metrics["reward"]

lesson.finish(metrics, claims, policies["PPO"])
