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
# # 8. Your own data, and your own reward
#
# **You have a spreadsheet of rated texts, or a function that scores them. How do you get a steered model, and how do
# you know that it worked?**
#
# The training is ILQL, as in lessons 2 and 3. What is new is where the reward comes from: a column of ratings, then a
# reward that you describe in English, and then a cell of your own.
#
# By the end you will be able to
#
# - steer a model from ratings alone, and judge it without trusting its own opinion;
# - spread a score over a text's tokens, and see which of them earned it;
# - go from a file to a saved policy in one call.
#
# Running it all takes about 4 minutes on two cores with bf16 (longer without), and 3 GB. It uses `distilgpt2`, and
# downloads `all-MiniLM-L6-v2`. Reading, with the exercises, takes about an hour.
#
# Open it in [Colab](https://colab.research.google.com/github/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/08_your_own_data.ipynb) or [Kaggle](https://kaggle.com/kernels/welcome?src=https://github.com/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/08_your_own_data.ipynb).

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" needs a GPU
seed = 0
num_processes = 1
output_dir = None  # None is a new folder under runs/
resume = None  # True goes on with the latest run of these settings, or loads it
overrides = {}  # such as {"rating_column": "stars"} or {"critic.steering.beta": 8}
model = None  # a Hub id or a folder; None is the profile's, distilbert/distilgpt2
reward_model = None  # a sentence encoder; None is the profile's, sentence-transformers/all-MiniLM-L6-v2
data = None  # a table with "text" and "rating", or Simulacra's SQLite file; None is generated captions
stories = None  # a table with "text"; None is the model's own stories
review = "a happy ending"  # what the stories are rewarded for: type your own
encoding = None  # of your text files, such as "cp1251"; None finds it out

# %%
import random

import torch
from IPython.display import display

from course_lib import WorkbookError
from course_lib.classroom import plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson8_own_data as kit
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Slider, TextBox
from course_lib.core.judges import SentenceEncoder
from course_lib.core.pretrained import load_language_model
from course_lib.data.texts import Columns, read_texts
from course_lib.recipes.reports import check_varied
from course_lib.tasks.ratings import generated_ratings
from course_lib.tasks.sentiment import read_reviews, repeat_to

lesson = Lesson(
    "08_your_own_data", kit.PROFILES, profile, seed, num_processes, output_dir, resume, overrides,
    edition=2, model=model, reward_model=reward_model, data=data, stories=stories, review=review, encoding=encoding,
)  # fmt: skip
config = lesson.config

# Files are read first, so that a fault in one shows at once.
source = lesson.tables["data"] if "data" in lesson.tables else generated_ratings(config.n_ratings, config.seed)
rated = read_texts(source, Columns(config.text_column), config.rating_column, config.ratings.drop_unrated)
check_varied(rated.ratings)
if "stories" in lesson.tables:
    told = read_reviews(lesson.tables["stories"], config.story_column, config.n_stories, config.n_samples, config.seed)
base = load_language_model(config.model, config.ratings.precision)
encoder = SentenceEncoder(config.reward_model, config.critic.precision)

# %% [markdown]
# ## Ratings, with no reward model
#
# People give captions to an image generator, and rate the pictures. Can we learn to write captions whose pictures they
# will like? PPO could not: it needs each new text scored, and our raters have gone home. Lesson 5 got round that with a
# reward model. ILQL needs none, since it learns from the rated texts as they stand.
#
# The built-in table is **generated**. Each phrase has an invented effect on the rating, and noise is added, as if
# raters disagreed. Give `data=` for real ones.
#
# Look at data before you train on it. Were rows dropped, or cut? Do the rewards differ?

# %%
from course_lib.recipes.from_texts import rewarded_episodes, standardised, steer

episodes, report = rewarded_episodes(base, rated, config.rating_column, config.ratings)
display(*kit.data_report(episodes, report))
table(["Rating", "Text"], zip(rated.ratings[:4], rated.whole, strict=False))

# %% [markdown]
# With no reward model there is also no judge, so we must set rows aside to make one. We split the table three ways: for
# the policy, for a judge, and for testing both. Copies of a text stay in the same part.
#
# Training has two stages. The model first *clones* the texts, since ILQL only chooses among what the model might say.
# Then the value heads learn. Ratings are standardised on the way, to mean 0 and deviation 1, so that one β suits any
# scale.

# %%
from course_lib.recipes.reports import split_rows

keys = rated.whole
used = random.Random(config.seed).sample(range(len(rated)), min(config.n_ratings, len(rated)))
training, aside = ([used[i] for i in side] for side in split_rows([keys[row] for row in used], 0.4, 4000, config.seed))
judging, testing = (
    [aside[i] for i in side] for side in split_rows([keys[row] for row in aside], 0.4, 2000, config.seed)
)
if min(len(judging), len(testing)) < 2:
    raise WorkbookError(f"{len(set(keys))} different texts are too few to split three ways. Give at least 15.")
print(
    f"Of {len(rated)} rows: {len(training)} for the policy, {len(judging)} for the judge, {len(testing)} for testing."
)
show_source(standardised, steer)

# %%
with plots.live_curves(lesson.run, q_loss="Q loss", advantage_std="spread of the advantage"):
    captioner = steer(base, episodes[training], config.ratings, lesson.run, stage="ratings")

# %% [markdown]
# ### The first test: can it rank?
#
# At a text's last token, Q is the reward that the heads expect for the whole. If they have learned anything, they will
# put held-out texts in about the raters' order. Ratings are coarse, so we compare *ranks*.
#
# ### Exercise 1: rank correlation (medium, 10 minutes)
#
# It is the ordinary correlation of the two lists' ranks. Equal values share the mean of their ranks.


# %%
def my_rank_correlation(first, second):  # both [n]; the result is one number
    raise NotImplementedError


rank_correlation = kit.RANK_CORRELATION.check(my_rank_correlation)
rank_correlation

# %% [markdown]
# **Predict before you run.** Suppose that the heads had learned the raters' tastes perfectly. Would the correlation be
# 1?

# %%
truth, predicted = torch.tensor(rated[testing].ratings), captioner.predicted_scores(episodes[testing])
correlation = float(rank_correlation.function(predicted, truth))
kit.plot_ranking(predicted, truth, correlation)

# %% [markdown]
# No: nobody can predict the noise. With real ratings, most of the spread is often noise, and a low correlation may be
# all there is to find. So compare it with another learner's.
#
# ### The second test: a separate judge
#
# Ranking old texts is not writing good new ones. And the policy cannot mark its own work: steering seeks out exactly
# the texts that its Q overrates. So we fit a judge that shares nothing with it: a linear regression, on other rows.
# Its inputs come from a **sentence encoder**, another model, which turns a text into one vector.
#
# ### Exercise 2: ridge regression (medium, 10 minutes)
#
# Each row of $X$ is a text's vector, and $y$ holds the ratings. Find the weights $w$ that minimise
# $\lVert Xw - y \rVert^2 + \text{penalty} \cdot \lVert w \rVert^2$.


# %%
def my_ridge(features, targets, penalty):  # features: [n, width]; targets: [n]; the result: [width]
    raise NotImplementedError


ridge = kit.RIDGE.check(my_ridge)
ridge

# %%
from course_lib.methods.evaluation import standard_error
from course_lib.tasks.ratings import Regressor

judge = Regressor(encoder, rated[judging].whole, rated[judging].ratings, ridge.function)
judge_correlation = float(rank_correlation.function(judge(rated[testing].whole), truth))
print(f"Rank correlation on the test rows: the judge {judge_correlation:.2f}, the policy's heads {correlation:.2f}.")

beginnings = repeat_to([" ".join(text.split()[:2]) for text in rated[testing].whole], config.n_samples)
beta = config.ratings.steering.beta
captions = {b: kit.measure(captioner, judge, beginnings, b) for b in (0, beta / 3, beta)}
kit.plot_steering({"captions": captions}, "the judge's rating")

# %%
Explorer(
    lambda prompt, beta: kit.samples_table(captioner, judge, prompt, beta),
    prompt=TextBox("prompt", beginnings[0]),
    beta=Slider("β", [-6, -3, -1, 0, 1, 3, 6], beta, stored=True),
)

# %% [markdown]
# A negative β writes what the raters would hate, from the same training.
#
# ## A reward that you describe in English
#
# Often there are no ratings, only a wish. So let the sentence encoder turn a story into one vector, and a *review*,
# such as "a happy ending", into another. Their cosine says how well they go together. A model used in this way is a
# **dual encoder**, and the cosine is our **similarity reward**. Change `review` in the parameters at the top, and you
# have a new reward, with no labels at all. (The settings and metrics call it `critic`, as in a literary critic. It has
# nothing to do with PPO's.)
#
# **Predict.** Which of these three stories will score highest?

# %%
from course_lib.tasks.stories import HELD_OUT_OPENINGS, TRAINING_OPENINGS, StoryCritic

critic = StoryCritic(encoder, config.review)
trials = ["They married, and were glad ever after.", "The ship sank, and all were lost.", "It was not a happy ending."]
table([f"Score for {config.review!r}", "Story"], zip(critic(trials).tolist(), trials, strict=True))

# %% [markdown]
# For "a happy ending", the winner is the story that says it was *not* one, and by a wide margin. The encoder measures
# what a text is *about*, and hardly notices a negation. So this reward pays for talking of happiness and of endings,
# and a policy will give us just that. Always try a reward on a few texts that ought to lose, before you train on it.
#
# ### Dense rewards
#
# So far a text got one score, at its end, and the value heads had to do the credit assignment. But this reward can
# score an unfinished story. So we can give **dense** rewards, and pay each token the *change* that it makes. With
# $x_{\le t}$ for the text up to token $t$,
#
# $$r_t = \text{score}(x_{\le t+1}) - \text{score}(x_{\le t}).$$
#
# The changes add up to the final score, less that of the prompt, which the policy cannot alter. So the best policy is
# the same, and only the reward arrives sooner. Adding rewards that help learning without changing the best policy is
# called **reward shaping**, and this kind, made of differences, is *potential-based* shaping.
#
# ### Exercise 3: differences (easy, 10 minutes)
#
# Column `t` of `prefix_scores` scores the text up to token `t`. Action `t` writes token `t + 1`. Where the mask is
# false the reward is 0. Once your function is right, the training below uses it.


# %%
def my_differences(prefix_scores, action_mask):  # [batch, time] and [batch, time - 1]; the result is like the mask
    raise NotImplementedError


differences = kit.DIFFERENCES.check(my_differences)
differences

# %% [markdown]
# Write a story, or another review, and see where the reward falls. Hover over a token for its value.

# %%
from course_lib.core.episodes import build_episodes
from course_lib.core.rewards import score, with_dense_rewards


def view_story(story, review):
    tokens = base.encode([story])[0][:100]
    episode = build_episodes([tokens[:1]], [[*tokens[1:], base.eos_id]], base.eos_id)
    return kit.reward_table(
        base, with_dense_rewards(StoryCritic(encoder, review), base, episode, differences.function), 0.1
    )


Explorer(
    view_story,
    story=TextBox(
        "story", "The dog was lost in the storm, but in the end it came home, and the children cried for joy."
    ),
    review=TextBox("review", config.review),
)

# %% [markdown]
# The built-in stories are the model's own. We train twice on them, for as many steps: once on the final score, and once
# on the differences. (Given `stories=`, the model first clones those, and then writes its own from their first words.)
#
# **Predict.** Which will get more score for its KL?

# %%
from course_lib.methods.cloning import fit_cloning
from course_lib.tasks.sentiment import own_samples, review_episodes

teller, openings, held_out, steering = base, TRAINING_OPENINGS, HELD_OUT_OPENINGS, config.critic.steering
if "stories" in lesson.tables:
    display(table(["The stories", "Rows"], told.report.items()))
    theirs = review_episodes(base, told, steering.max_new_tokens)
    teller = fit_cloning(base, theirs, config.critic.cloning, lesson.run, stage="stories", seed=config.seed)
    openings, held_out = told.openers, told.held_out_openers

written = own_samples(teller, repeat_to(openings, config.n_stories), steering)
rewarded = {
    "final": written.with_scores(score(critic, teller, written)),
    "dense": with_dense_rewards(critic, teller, written, differences.function),
}
tellers = {name: steer(teller, one, config.critic, lesson.run, stage=name) for name, one in rewarded.items()}

# %%
prompts = repeat_to(held_out, config.n_samples)
before = kit.measure(tellers["dense"], critic, prompts, 0)
curves = {
    name: {0: before} | {b: kit.measure(one, critic, prompts, b) for b in (steering.beta / 2, steering.beta)}
    for name, one in tellers.items()
}
kit.plot_steering(curves, f"similarity to {config.review!r}".replace("$", ""))

# %% [markdown]
# Compare the two at equal KL, not at equal β. The dense policy is a little ahead there, and at one β it moves much
# further: from the same stories its heads have found clearer advantages, since each token came with its own answer. The
# price is a score for every beginning of every story, some twenty times the encoder's work.
#
# Here are the dense policy's stories, coloured in the same way. Raise β, and look for the reward's weakness in them:
# words about smiling, or about going back and going home, in stories that do not end well, or at all.


# %%
def view_steered(prompt, beta):
    return kit.reward_table(
        teller, with_dense_rewards(critic, teller, tellers["dense"].sample([prompt] * 4, beta=beta)), 0.1
    )


Explorer(
    view_steered,
    prompt=TextBox("prompt", held_out[0]),
    beta=Slider("β", [0, 2, 4, 8, 16, 32], steering.beta, stored=True),
)

# %% [markdown]
# ## Your turn
#
# **1. Point at a file.** It may be CSV, Excel, JSON, Parquet, SQLite or plain text. So that this runs as it stands, we
# save the model's stories as one. For your own, change the last two lines, and remove their `#`.

# %%
import tempfile
from pathlib import Path

import pandas as pd

from course_lib.core.chat import whole_texts

my_file, my_column = Path(tempfile.mkdtemp(), "stories.csv"), "text"
pd.DataFrame({"text": whole_texts(teller, written)}).to_csv(my_file, index=False)
my_recipe = config.mine  # short texts, and no cloning, since these are the model's own

# my_file, my_column = "my_texts.xlsx", "comment"
# my_recipe = config.mine.updated({"clone_first": True, "max_tokens": 128, "steps": 1000})

# %% [markdown]
# **2. Write a reward.** It takes a list of texts, and returns a number for each. This one dislikes the letter *e*. Or
# set `my_reward` to the name of a column.


# %%
def my_reward(texts):
    return [-text.lower().count("e") / max(len(text), 1) for text in texts]


# %% [markdown]
# **3. Read the report.** Are the rows that you expected there? If most rewards are the same, ILQL has little to go on.

# %%
my_ratings = my_reward if isinstance(my_reward, str) else None
my_texts = read_texts(my_file, Columns(my_column), my_ratings, my_recipe.drop_unrated)
my_episodes, my_report = rewarded_episodes(base, my_texts, my_reward, my_recipe)
display(*kit.data_report(my_episodes, my_report))

# %% [markdown]
# **4. Train.** This one call is all that a program of your own needs. The settings are optional: by default, the
# number of steps follows the size of the data.

# %%
import course_lib

mine = course_lib.train_ilql(
    config.model, data=my_file, text=my_column, reward=my_reward, output_dir=lesson.stage("mine"), **my_recipe.flat()
)  # fmt: skip

# %% [markdown]
# **5. Measure it.** A few samples prove nothing. So we sample from held-out prompts before and after steering, with the
# same random numbers, and report the gain beside its price. (A column of ratings cannot score new texts, so every
# reward below would be 0. Fit a judge on other rows instead, as we did for the captions.)

# %%
my_judge = my_reward if callable(my_reward) else lambda texts: [0.0] * len(texts)
my_beta = mine.sampling.beta
my_results = {b: kit.measure(mine, my_judge, prompts, b) for b in (0, my_beta, 3 * my_beta)}
my_gains = {b: one["scores"] - my_results[0]["scores"] for b, one in my_results.items()}
table(
    ["β", "Reward", "Gain, and its standard error", "KL", "Distinct-2"],
    [
        (f"{b:g}", one["score"], f"{gain.mean():+.3g} ± {standard_error(gain):.2g}", one["kl"], one["distinct2"])
        for (b, one), gain in zip(my_results.items(), my_gains.values(), strict=True)
    ],
)

# %% [markdown]
# **6. Move β.** A gain of under two standard errors may be noise. So short a training finds only small advantages, and
# needs a large β. Look for the largest value at which the texts still read well.

# %%
Explorer(
    lambda prompt, beta: kit.samples_table(mine, my_judge, prompt, beta),
    prompt=TextBox("prompt", held_out[0]),
    beta=Slider("β", [-16, -8, 0, 4, 8, 16, 32], my_beta, stored=True),
)

# %% [markdown]
# **7. Take it with you.** Training saved the policy, in a folder that needs nothing else. A new Python process opens
# it.

# %%
import json
import subprocess
import sys

program = """
import json, sys, course_lib
print(json.dumps(course_lib.load_policy(sys.argv[1]).generate(["Once upon a time"], beta=4, seed=0)))
"""
command = [sys.executable, "-c", program, lesson.stage("mine")]
output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
there, here = json.loads(output.splitlines()[-1]), mine.generate(["Once upon a time"], beta=4, seed=0)
table(["In the new process", "Here"], zip(there, here, strict=True))

# %% [markdown]
# `train_ppo`, `train_bc` (behavioral cloning), `train_lhts` and `train_reward_model` are called in the same way. Which
# method should you choose? Lesson 9 compares the main ones, and some new ones, on one chart of reward against KL.
#
# ## How this differs from the papers
#
# - Our similarity reward follows CARP (Matiana et al.), which is trained on stories and their real critiques. Our
#   encoder was trained for sentence similarity in general.
# - Our ratings stand in for Simulacra Aesthetic Captions, which holds people's ratings of real images. `data=` reads
#   its SQLite file as it is.
# - As in lesson 3, the trunk is frozen and the heads are factored, which is a smaller model of Q than the paper's.
#
# ## References
#
# - Snell et al. (2022),
#   [Offline RL for Natural Language Generation with Implicit Language Q Learning](https://arxiv.org/abs/2206.11871).
# - Matiana et al. (2021),
#   [Cut the CARP: Fishing for Zero-Shot Story Evaluation](https://arxiv.org/abs/2110.03111).
# - Ng, Harada and Russell (1999), *Policy Invariance Under Reward Transformations*, on why differences of a score leave
#   the best policy alone.
#
# ## What we showed

# %%
after, rated_before, rated_after = curves["dense"][steering.beta], captions[0], captions[beta]
gain, rating_gain = after["scores"] - before["scores"], rated_after["scores"] - rated_before["scores"]
lesson.finish(
    metrics={
        "ratings_rank_correlation": correlation,
        "judge_rank_correlation": judge_correlation,
        "ratings_base": rated_before["score"],
        "ratings_steered": rated_after["score"],
        "ratings_gain_stderr": standard_error(rating_gain),
        "ratings_kl": rated_after["kl"],
        "critic_base": before["score"],
        "critic_steered": after["score"],
        "critic_gain_stderr": standard_error(gain),
        "kl": after["kl"],
        "distinct2_base": before["distinct2"],
        "distinct2": after["distinct2"],
        "critic_steered_final": curves["final"][steering.beta]["score"],
        "kl_final": curves["final"][steering.beta]["kl"],
        "own_reward_base": my_results[0]["score"],
        "own_reward": my_results[3 * my_beta]["score"],
        "own_gain_stderr": standard_error(my_gains[3 * my_beta]),
    },
    claims={
        "The heads rank held-out ratings, with a correlation over 0.5": correlation > 0.5,
        "A separate judge prefers the steered captions": rating_gain.mean() > 3 * standard_error(rating_gain),
        "The similarity reward rises by over three standard errors": gain.mean() > 3 * standard_error(gain),
        "The stories keep at least 80% of distinct-2": after["distinct2"] >= 0.8 * before["distinct2"],
        "A new process writes the same text": there == here,
    },
    policy=tellers["dense"],
)
