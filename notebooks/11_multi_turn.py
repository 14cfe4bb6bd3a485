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
# # 11. Many turns: Wordle, and a tool
#
# **What changes when the world answers back?**
#
# In most lessons so far, the model wrote one response and got one score. An *agent*, like lesson 6's, acts, reads what
# its **environment** replies, and acts again. Now we train agents from rewards, and must deal with two things. Part of
# each episode is not the model's own writing. And there is luck: the same action may turn out well or badly, for
# reasons that the agent cannot see.
#
# By the end you will be able to
#
# - say why lucky games mislead filtered cloning, why a bad player's games mislead one step of policy improvement, and
#   how ILQL copes with both;
# - train a chat model to use a tool, rewarding only its final answer, and say which tokens must get no loss;
# - write an environment of your own.
#
# Running it all takes about 10 minutes on two cores, and under 4 GB. It downloads `SmolLM2-135M-Instruct`. Reading,
# with the exercises, takes about 90 minutes. It builds on ILQL from lesson 2, and on GRPO from lessons 9 and 10.
#
# Open it in [Colab](https://colab.research.google.com/github/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/11_multi_turn.ipynb) or [Kaggle](https://kaggle.com/kernels/welcome?src=https://github.com/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/11_multi_turn.ipynb).

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" has more words and a larger model, for a GPU
seed = 0  # it also chooses the list of words
num_processes = 1
output_dir = None  # None is a new folder under runs/
resume = None  # True goes on with the latest run of these settings, or loads it
overrides = {}  # such as {"wordle.ilql.tau": 0.8}, or {"wordle.shares": [0.05, 0.95, 0]} for no repeater
model = None  # for part 2: a Hub id or a folder; None is the profile's, HuggingFaceTB/SmolLM2-135M-Instruct

# %%
from functools import partial

import torch  # noqa: F401  (for your answers)

import course_lib
from course_lib.classroom import plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson11_multi_turn as kit
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Keypad, Slider

lesson = Lesson(
    "11_multi_turn", kit.PROFILES, profile, seed, num_processes, output_dir, resume, overrides,
    edition=2, model=model,
)  # fmt: skip
config, run = lesson.config, lesson.run
chat_model = course_lib.load_model(config.model, config.precision)  # now, so that a wrong name shows at once

# %% [markdown]
# ## Part 1. Wordle
#
# ### Play first
#
# One of the words below is the secret, and you have six guesses. After each, a letter turns green (`G`) if it is in the
# right place, yellow (`Y`) if it belongs elsewhere, and grey (`.`) otherwise. **Each wrong guess costs 1.** Play a few
# games, and keep your average. For a new secret, press *restart* and then move the slider.

# %%
from course_lib.tasks.wordle.best_play import Solver, optimal_q
from course_lib.tasks.wordle.rules import Wordle, word_list

wordle = config.wordle
words = word_list(config.seed, wordle.n_words)
solver = Solver(words)
print(" ".join(words))
kit.GameExplorer(solver)

# %% [markdown]
# ### Exercise 1: the colours (medium, 15 minutes)
#
# Return the colours as a string, such as `"YGYG"` for the guess `tale` and the secret `late`. Take care with repeated
# letters. Each letter of the secret can colour only one letter of the guess. It goes to the letter in the same place if
# that matches, which turns green, and otherwise to the leftmost match that has no colour yet, which turns yellow. So
# the guess `ball` against the secret `lake` gives `".GY."`: the secret has only one `l`, so the second stays grey.


# %%
def my_colours(guess, secret):  # two words of one length
    raise NotImplementedError


kit.COLOURS.check(my_colours)

# %% [markdown]
# An environment needs only two methods. `reset` starts an episode from one row of a table, which here holds the secret,
# and returns the first text. `step` takes the agent's action, and returns the next text, a reward, and whether the
# episode is over.

# %%
show_source(Wordle)

# %% [markdown]
# ### The exact answer
#
# The agent cannot see the secret, which is a case of *partial observability*. But all that its guesses and their
# colours tell it is which words are still possible, and each of those is equally likely. So that set of words $S$,
# together with the number $n$ of guesses left, is a **Markov state**: nothing else in the history affects what happens
# next. Over these states the game is an MDP, and we can solve it as we solved the graph in lesson 1.
#
# Suppose that we guess $a$, and the secret is $w$.
#
# 1. If $w = a$, the game ends at no further cost.
# 2. Otherwise we get the reward $-1$ and see the colours. The words that are still possible are those of $S$ that would
#    have given the same colours. Call them $S_{a,w}$. With one guess fewer, they are worth $V^*_{n-1}(S_{a,w})$.
# 3. We do not know $w$, so we take the mean over the $|S|$ words that it could be.
#
# That gives the Bellman equations:
#
# $$Q^*_n(S, a) = \frac{1}{|S|} \sum_{w \in S,\; w \ne a} \Big({-1} + V^*_{n-1}\big(S_{a,w}\big)\Big),
# \qquad V^*_n(S) = \max_a Q^*_n(S, a), \qquad V^*_0 = 0.$$
#
# Notice that we take the **maximum over what we choose, the guess, and the mean over what we do not, the secret**. Keep
# that in mind below: filtered cloning in effect takes a maximum over both, and one step of policy improvement learns
# its values with a mean over both.

# %%
show_source(optimal_q)

# %%
print(
    f"{len(solver.possible)} sets of words can arise. The best play makes {-solver.optimum:.2f} wrong guesses a game."
)

# %% [markdown]
# ### The data
#
# We will learn offline, from the games of three players, who together make up the behaviour policy. The data does not
# say who played which game.
#
# - The **expert** always makes a best guess.
# - The **casual** player picks at random: half the time among the words that are still possible, and otherwise among
#   all the words.
# - The **repeater** makes two good guesses, whose $Q^*$ is within 0.15 of the best, and then only repeats them. So good
#   first and second guesses often appear in games that end badly.

# %%
from course_lib.core.chat import shown
from course_lib.tasks.wordle.as_text import as_episodes, as_player, wordle_transformer

games = solver.mixed_games(wordle.shares, wordle.n_games, config.seed)
episodes = as_episodes(solver, games.values())
untrained = wordle_transformer(solver, wordle.transformer, config.seed)

rows = []
for name, some in games.items():
    (example,) = shown(untrained, as_episodes(solver, [some])[some.returns.argsort()[len(some.secrets) // 2, None]])
    rows.append((name, len(some.secrets), float(-some.returns.mean()), example))
rows.append(("all", len(episodes), float(-episodes.returns.mean()), ""))
table(["Player", "Games", "Wrong guesses", "A typical game, with the actions between ⟦ and ⟧"], rows)

# %% [markdown]
# Most of the games are the casual player's, and only a few are the expert's. In the examples, the casual player tries
# words that the colours have already ruled out. The repeater learns a great deal from its first two guesses, and never
# uses it.
#
# To our small transformer a guess is one token, and the environment's reply, such as `tale:YGYG`, is another. **Only
# the guesses are actions.** The model reads the replies, but they get no loss. The next state after a guess is the text
# up to and including the reply, so the TD target uses the value there, after the colours are known.
#
# ### Exercise 2: the action mask (easy, 5 minutes)
#
# An episode is made of pieces, each written either by the agent or by the environment. Given each piece's number of
# tokens, and whether it is the agent's, return `action_mask`. The model predicts token $t + 1$ at position $t$, so
# position $t$ of the mask is true if token $t + 1$ is an action.


# %%
def my_action_mask(lengths, is_agent):  # both: [pieces]; the result: [tokens - 1]
    raise NotImplementedError


kit.ACTION_MASK.check(my_action_mask)

# %% [markdown]
# ### Measuring through the luck
#
# One game's return depends a lot on luck, but the solver lets us take most of that noise out. The **regret** of a guess
# is $V^*(s) - Q^*(s, a)$: how much worse it is than the best guess, on average over the secrets. Add up the regrets
# along a trajectory, and take the mean over games:
#
# $$\begin{aligned}
# \mathbb{E}\Big[\sum_t \big(V^*(s_t) - Q^*(s_t, a_t)\big)\Big]
# &= \mathbb{E}\Big[\sum_t \big(V^*(s_t) - r_t - V^*(s_{t+1})\big)\Big] && \text{by the Bellman equation} \\
# &= V^*(s_0) - \mathbb{E}\Big[\sum_t r_t\Big] && \text{as the values in between cancel.}
# \end{aligned}$$
#
# The last state's value drops out too, since a finished game is worth 0. So a policy's mean return is the best possible
# return minus its mean total regret. A best guess has no regret however it turns out, so this estimate is much less
# noisy than the mean of the returns. We take it over some thousands of games.
#
# We report it as the **gap closed**, which is 0 for the data's mean return and 1 for the best possible return. Policies
# are sampled at temperature 1, except in the columns marked greedy.
#
# ### Cloning, and filtered cloning
#
# Filtered cloning keeps only the games with few wrong guesses. In lesson 1 it did very well on the easy graph, and
# failed on the hard one, where no logged walk was the best. Here the data does hold perfect play, the expert's. The
# question is whether a filter can find it. We try several limits on the number of wrong guesses, and keep the best.
#
# **Predict.** Our strictest filter keeps only games that were won quickly. Will nearly all of their guesses be optimal?

# %%
from course_lib.methods.cloning import Cloning

judge = kit.Referee(solver, float(episodes.returns.mean()), wordle.n_judged)
clones, rows = {}, []
for most in dict.fromkeys([*wordle.most_wrong, 6]):
    kept = episodes[episodes.returns >= -most]
    clones[most] = Cloning(untrained, kept, wordle.cloning, seed=config.seed).fit(run, f"clone-{most}")
    gap = judge.gap_closed(as_player(solver, clones[most]))
    mistakes = kit.share_of_mistakes(solver, games.values(), most)
    rows.append((most, f"{len(kept) / len(episodes):.0%}", f"{mistakes:.0%}", kit.with_error(gap)))

best = max(wordle.most_wrong, key=lambda most: judge.gap_closed(as_player(solver, clones[most])).mean())
table(["Limit on wrong guesses", "Games kept", "Kept guesses that are not optimal", "Gap closed"], rows)

# %% [markdown]
# The last row keeps every game. That is plain cloning, which plays about as well as its data. A filter helps, but
# closes only about half of the gap. The third column shows why: even in the games that were won quickly, about half of
# the guesses are not optimal. Those games were lucky. A filter selects for good choices *and* good luck together, so it
# cannot tell a good guess from a bad one that happened to work.
#
# The two strictest limits come out about equal. The stricter of them keeps slightly better guesses, but its games are
# shorter, so they show even less of what to do late in a game.
#
# ### One step of improvement, and ILQL
#
# ILQL treats choice and luck differently, as the solver does. $Q(s, a)$ is fitted to the TD target $r + V(s')$ by plain
# squared error, which takes the *mean* over the colours that may come back. $V(s)$ is the $\tau$-expectile of $Q$,
# which for a high $\tau$ comes near the *maximum* over the guesses.
#
# At $\tau = \tfrac12$ the expectile is a mean too. Then $Q$ is the value of a guess *if the behaviour policy plays the
# rest of the game*. Steering by that $Q$ is called **one step of policy improvement**. At a high $\tau$, $Q$ is nearer
# to the value of a guess if the rest of the game is played *well*. Lesson 2 showed a small case in which that
# difference matters, and the repeater makes it matter here.
#
# **Predict.** The repeater always opens with one of the best first guesses. How will $\tau = \tfrac12$ rank those?

# %%
from course_lib.methods.ilql import ILQL

one_step = ILQL(untrained, episodes, wordle.ilql, seed=config.seed, tau=0.5).fit(run, "one-step")
ilql = ILQL(untrained, episodes, wordle.ilql, seed=config.seed).fit(run, "ilql")
kit.plot_openings(solver, {"τ = 0.5": one_step, f"τ = {wordle.ilql.tau:g}": ilql})

# %% [markdown]
# The words are sorted by their exact value, and the repeater's first guesses are shaded. The values for
# $\tau = \tfrac12$ lie far below the exact ones, because the behaviour policy plays badly. Those for the high $\tau$
# are much nearer. But a policy depends only on how the guesses *compare* with each other.
#
# At $\tau = \tfrac12$, the second and third best words are ranked among the worst, because most games that begin with
# them are the repeater's. The high $\tau$ ranks those two words just as badly. An expectile is not quite a maximum, and
# too few games go on well from them to outweigh the repeater's.
#
# The two differ on the very best word, with which the expert's games also begin. The high $\tau$ gives those games most
# of the weight, so the word gets nearly its exact value, and a clear lead. At $\tau = \tfrac12$ they are averaged with
# the repeater's, and the word is about level with several worse ones. In the stored run it just comes first, but so
# small a lead is within the network's error.
#
# Now we let each policy play.

# %%
betas = [2, 4, 8, 16, 32, 64]
one_step_beta = max(betas, key=lambda beta: judge.gap_closed(as_player(solver, one_step, beta)).mean())
players = {
    "Cloning": partial(as_player, solver, clones[6]),
    "Filtered cloning, at its best": partial(as_player, solver, clones[best]),
    f"One step, at its best β, {one_step_beta}": partial(as_player, solver, one_step, one_step_beta),
    f"ILQL, at β {wordle.beta:g}": partial(as_player, solver, ilql, wordle.beta),
}
judge.table(players)

# %% [markdown]
# Where does each policy lose? The next table splits the mean total regret by the guess at which it arose. A game that
# has already ended adds 0.

# %%
judge.regret_table(players)

# %% [markdown]
# - **Filtered cloning** loses at the first two guesses, where it copies lucky guesses along with good ones. It loses
#   again in the last three, which the games that it kept were too short to show.
# - **One step** closes most of the gap. In the stored run nearly all of its regret is at the second guess, where it
#   avoids good words because the repeater wasted them. From the third guess on the repeater only repeats itself, so it
#   no longer spoils the value of any good word.
# - **ILQL** has almost no regret at any guess, although few of the games in its data were played well.
#
# The greedy column matters for a fair comparison. A large $\beta$ already makes ILQL almost greedy, and when the
# filtered clone plays greedily too, ILQL's lead is much smaller. The casual player's mistakes are scattered over many
# words, so the clone's *likeliest* guess is often a best one, even where its other guesses are together more likely.
# That fails when the mistakes agree. Plain cloning gets *worse* when it is greedy, because its likeliest guess is then
# often the repeater's.
#
# Now play with ILQL's advice. The table lists its likeliest next guesses. At $\beta = 0$ it imitates the data. The best
# guess is sometimes a word that cannot be the secret, because its colours tell the remaining words apart. Does ILQL
# find those?
#
# Not always. The board starts with a poor first guess, which neither the expert nor ILQL would make. In the stored run,
# the exact $Q^*$ then favours words that cannot be the secret. ILQL's learned $Q$ is not accurate enough to see that,
# and it picks a word that is commoner in the data. The tables above measured only the states that ILQL's own play
# reaches. Elsewhere it has had less data, and makes mistakes.

# %%
Explorer(
    partial(kit.advice, solver, ilql),
    game=Slider("game", range(1, 21), 1, stored=True),
    beta=Slider("β", [0, 1, *betas], wordle.beta, stored=True),
    guesses=Keypad("guesses", words, (0,)),
)

# %% [markdown]
# ### Going on online
#
# If the agent may play the game itself, it can explore, and is no longer limited to what the data shows. We start GRPO
# from the filtered clone, and give it `environment=` in place of a reward function. A rollout now plays many games side
# by side, each in an environment of its own.
#
# All the games of a group have the same secret. Subtracting the group's mean therefore removes the effect of an easy or
# a hard secret. A lucky guess still gets a high advantage in its own group, but over many secrets the luck averages
# out.

# %%
from course_lib.methods.grpo import GRPO


def gap_so_far(policy):
    return {"gap_closed": float(judge.gap_closed(as_player(solver, policy)).mean())}


secrets = [{"secret": word} for word in words]
with plots.live_curves(run, exact={"gap_closed": 1}, gap_closed="gap closed", turns="guesses in a game"):
    online = GRPO(
        clones[best].model, secrets, config=wordle.online,
        environment=partial(Wordle, words), seed=config.seed, evaluate=gap_so_far,
    ).fit(run, "online")  # fmt: skip

# %%
print(f"It played {wordle.online.steps * wordle.online.batch_size:,} games.")
players["Filtered cloning, then GRPO"] = partial(as_player, solver, online)
judge.table(dict(list(players.items())[-2:]))

# %% [markdown]
# GRPO closes most of the gap that the clone left, and its greedy play is as good as ILQL's. Much of the gain is from
# putting more probability on guesses that the clone already ranked first, as the clone's own greedy result shows. The
# policy gradient raises the *mean* return of the policy's own games, so luck does not mislead it, and it never sees the
# repeater's games. But it had to play thousands of new ones. Offline RL is for when such trials are too costly or too
# risky: with real users, say, or real patients.
#
# ## Part 2. A tool
#
# A tool is an environment too. The model writes a call, and the environment replies with the result. Our tool looks
# things up in a table. Every question has a table of its own, with random numbers, so the model cannot know the answer
# or learn it by heart. We read the call with a regular expression. **Never hand a model's text to `eval`**, which would
# run whatever code the model wrote.

# %%
from course_lib.tasks.lookup import LookUp, guessing_player, lookup_questions

questions = lookup_questions(2000, config.seed)
held_out = lookup_questions(config.n_held_out, config.seed, is_held_out=True)
print(questions[0])
show_source(LookUp)

# %% [markdown]
# ### Teach only the form
#
# This is lesson 10's cold start problem again: a model that never makes a call gives GRPO nothing to reinforce. So we
# first clone a few episodes, which `collect` gets from a scripted player. That player looks up one of the question's
# two things *at random*, and answers with one of the result's two numbers *at random*. It is right only if both choices
# are, which is one time in four.

# %%
demonstrations = course_lib.collect(guessing_player, LookUp, questions[:200], seed=config.seed)
knows_form = course_lib.train_bc(
    chat_model, demonstrations, output_dir=lesson.stage("form"), cloning=config.form, seed=config.seed
)

# %% [markdown]
# The report shows an episode as the model reads it. The tool's result arrives as a user's turn, in the model's own chat
# template. It is outside the brackets, so it gets no loss. In the stored example the player looks up the wrong thing,
# as it does half the time: the demonstrations teach only the form.
#
# ### Reward only the answer
#
# The call itself earns nothing. Paying for a good call would be *reward shaping*, and we would have to say what a good
# call is. We leave GRPO to work out which actions earned the reward, which is the problem of **credit assignment**. Its
# way is the simplest one. Every action of an episode gets the same advantage, so a good call is reinforced only because
# right answers tend to follow it.
#
# **Predict.** There are two things to learn: what to look up, and which number to give. What accuracy would one of them
# bring without the other?

# %%
agent = course_lib.train_grpo(
    knows_form, questions, environment=LookUp, output_dir=lesson.stage("tool"), seed=config.seed, **config.grpo.flat()
)

# %%
curves = {"reward": "share of answers that are right", "tied_share": "share of groups that are tied"}
plots.plot_curves(lesson.stage("tool").log("grpo"), curves)

# %% [markdown]
# With either skill alone, the other choice is still a coin toss, so the accuracy would be a half. The curve goes well
# past that, so the agent has learned both. By the end most groups are tied, because all their answers are right.
#
# Those were the training questions. We test on questions about things that training never mentioned. As a control, the
# trained agent also plays with a tool that finds nothing.


# %%
def played(policy, environment=LookUp, rows=held_out, max_new_tokens=config.grpo.max_new_tokens):
    return course_lib.rollout(
        policy.model, rows, environment=environment, max_new_tokens=max_new_tokens, seed=config.seed, exact=False
    )


tests = {
    "After cloning": played(knows_form),
    "After GRPO": played(agent),
    "After GRPO, with no tool": played(agent, partial(LookUp, has_tool=False)),
}
table(["Agent", "Accuracy"], [(name, kit.with_error(one.returns)) for name, one in tests.items()])

# %% [markdown]
# The agent is far better than the clone, but less accurate on these new things than it was at the end of training.
# Without a working tool it gets next to nothing right, so its answers do come from the tool.
#
# Here is a question that GRPO put right, and then one that the agent still gets wrong, if there is one. The actions are
# blue.

# %%
before, after = tests["After cloning"].returns, tests["After GRPO"].returns
kit.transcripts(chat_model, dict(list(tests.items())[:2]), [int((after - before).argmax()), int(after.argmin())])

# %% [markdown]
# The clone has learned the form, and guesses the rest. After GRPO the agent usually looks up the thing that was asked
# about, and picks the right number from the result.
#
# Its failure in the stored run is of another kind. Asked about a sofa, it looks up "coffee", which is not in the
# question at all. When the tool replies "not found", it only repeats the call. This is distribution shift, twice over.
# The thing's name was new to the agent, and its mistake then led to a state that the demonstrations never showed. As in
# lesson 6, one error leads to another.
#
# Two details matter in any trainer for many turns. First, the episode is kept as tokens, and is never decoded to text
# and encoded again. Encoding could split the same text into different tokens, and we would then train on actions that
# the model never took. Second, the *KV cache*, which holds the attention keys and values of the tokens read so far, is
# kept between turns, so that each turn has to read only the new tokens.
#
# ### Lab: training on the tool's output
#
# Suppose that we want to clone the trained agent's episodes into a fresh model. Many logs store all that follows the
# question as one text: the call, the result and the answer. If we train on that text as the assistant's reply, the
# tokens of the tool's result become actions, and nothing warns us.
#
# **Predict.** What will the new model do after it has written a call?


# %%
def as_one_reply(game):
    system, question, *rest = game["messages"]
    return {"messages": [system, question, {"role": "assistant", "content": "\n".join(one["content"] for one in rest)}]}


logs = course_lib.collect(agent, LookUp, questions[: config.lab.steps * config.lab.batch_size], seed=config.seed)
mistaken = course_lib.train_bc(
    chat_model, list(map(as_one_reply, logs)), output_dir=lesson.stage("lab"), cloning=config.lab, seed=config.seed
)

# %%
lab = played(mistaken, rows=held_out[:48], max_new_tokens=4 * config.grpo.max_new_tokens)
waits = lab.notes["turn"].amax(1) > 1
print(f"It waits for the tool in {waits.float().mean():.0%} of episodes, and is right in {lab.returns.mean():.0%}.")
print("The first question's true table:", held_out[0]["table"])
kit.transcripts(chat_model, {"Trained on the tool's output": lab}, [0, 1])

# %% [markdown]
# It no longer waits for the tool. It goes straight on, **makes up a result**, and answers from that. It was trained to
# write the tool's output, so it does. It has never seen the table, so its numbers are right only by chance. This short
# training has also garbled the form. In the stored run, the first made-up result has two prices, and the model answers
# with one of them although it was asked for the weight. The second has no price, but it would look convincing to anyone
# who did not check the table.
#
# The same fault has a form that is harder to notice, in which the turns are kept apart but the action mask covers
# everything after the prompt. The agent then still stops for the tool. But much of its loss comes from trying to
# predict random numbers, and in RL the advantage is applied to tokens that it never chose. Whenever you train an agent,
# **print one episode with its mask**, as these reports do.
#
# ## Part 3. Your own environment
#
# ### Exercise 3: higher or lower (medium, 15 minutes)
#
# The agent has three guesses at a secret number from 1 to 7. `reset` returns any text that says so. For a right guess,
# `step` replies `"right"` with the reward 1, and the episode ends. For a wrong one it replies `"higher"` if the secret
# is higher than the guess, and otherwise `"lower"`, with the reward 0. The episode also ends after the third guess.
#
# A model can write anything, so ignore spaces and newlines round a number. Any other text gets the reply
# `"not a number"` and the reward 0, and uses up a guess.


# %%
class MyEnvironment:
    def reset(self, secret):
        raise NotImplementedError

    def step(self, action):  # returns a text, a reward, and whether the episode is over
        raise NotImplementedError


higher_or_lower = kit.ENVIRONMENT.check(MyEnvironment)
higher_or_lower

# %% [markdown]
# Always try an environment with a scripted player before you train in it. This one halves the range each time, so it
# should win every game.


# %%
def halving(messages):
    guess, step = 4, 2
    for reply in messages[2::2]:
        guess, step = guess + (step if reply["content"] == "higher" else -step), step // 2
    return str(guess)


trials = course_lib.collect(halving, higher_or_lower.function, [{"secret": secret} for secret in range(1, 8)])
table(
    ["Turns", "Rewards"],
    [(" ".join(one["content"] for one in game["messages"][1:]), game["rewards"]) for game in trials],
)

# %% [markdown]
# From here, each way to learn is one call. Make `my_rows`, a list of a few hundred rows such as `{"secret": 3}`. Write
# a player that guesses at random, and pass it to `collect` to get `my_games`.
#
# ```python
# my_clone = course_lib.train_bc(chat_model, my_games)  # imitate them
# my_ilql = course_lib.train_ilql(chat_model, my_games, "rewards")  # do better than them, offline
# my_agent = course_lib.train_grpo(my_clone, my_rows, environment=MyEnvironment)  # or online; also train_ppo
# ```
#
# ## How this differs from the papers
#
# - The ILQL paper's Wordle has hundreds of five-letter words, which its model writes letter by letter. Ours has so few
#   words that it can be solved exactly, and our model can write only those. The token for the colours also names the
#   guess, which helps a small network to learn much sooner.
# - The paper's repeating player begins exactly as its expert does. Ours begins with any good guess, so it also spoils
#   the values of good guesses that the expert never makes.
# - Our tool is called once, with two words. Real agents write their calls in JSON, make many of them, and read long
#   results. Their chat templates have a separate role for a tool's results, where we use the user's.
#
# ## References
#
# - Snell et al. (2022),
#   [Offline RL for Natural Language Generation with Implicit Language Q Learning](https://arxiv.org/abs/2206.11871).
# - Abdulhai et al. (2023), [LMRL Gym](https://arxiv.org/abs/2311.18232), for more tasks of many turns.
# - Paster et al. (2022), [You Can't Count on Luck](https://arxiv.org/abs/2205.15967), for why the best games mislead.
# - Kakade and Langford (2002), *Approximately Optimal Approximate Reinforcement Learning*, for the sum of regrets,
#   which is known as the performance difference lemma.
# - Jin et al. (2025), [Search-R1](https://arxiv.org/abs/2503.09516), for RL with a search tool, whose results are
#   masked.
#
# ## What we showed

# %%
names = ["cloning", "filtered", "one_step", "ilql", "online"]
metrics = {}
for name, at in zip(names, players.values(), strict=True):
    metrics[f"gap_closed_{name}"] = float(judge.gap_closed(at()).mean())
    metrics[f"gap_closed_{name}_greedy"] = float(judge.gap_closed(at(temperature=0)).mean())
gaps = {name: metrics[f"gap_closed_{name}"] for name in names}
base, trained, no_tool = (float(one.returns.mean()) for one in tests.values())
metrics |= {"tool_accuracy_base": base, "tool_accuracy": trained, "tool_accuracy_no_tool": no_tool}

lesson.finish(
    metrics=metrics | {"lab_accuracy": float(lab.returns.mean())},
    claims={
        "ILQL closes at least 0.8 of the gap": gaps["ilql"] >= 0.8,
        "That is at least 0.15 more than filtered cloning": gaps["ilql"] >= gaps["filtered"] + 0.15,
        "It is more than one step of improvement closes": gaps["ilql"] > gaps["one_step"],
        "Online, GRPO adds at least 0.2 to filtered cloning": gaps["online"] >= gaps["filtered"] + 0.2,
        "With the tool, accuracy goes from at most 0.5 to at least 0.85": base <= 0.5 and trained >= 0.85,
        "With no tool, it is under 0.1": no_tool < 0.1,
        "A model that was trained on the tool's output is right under 0.2 of the time": lab.returns.mean() < 0.2,
    },
    policy=agent,
)
