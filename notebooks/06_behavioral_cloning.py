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
# # 6. Behavioral cloning: an agent that learns by watching
#
# **A model predicts an expert's next move very well. Can it do the expert's job?**
#
# So far our models wrote, and nothing answered. An *agent* acts, the world changes, and the agent must go on from
# wherever it has got itself. We teach a language model to play a grid game by imitating a bot, watch it get stuck, and
# find out which further labels are worth asking for.
#
# By the end you will be able to
#
# - turn a language model into an agent with a fixed set of actions;
# - explain what a held-out loss cannot tell you, and derive how mistakes compound;
# - have the expert label the agent's own mistakes (DAgger), and say when that beats more of the same data.
#
# Running it all takes about 7 minutes on two cores with bf16 (longer without), and 4 GB. It
# downloads `google/flan-t5-small`. Reading, with the exercises, takes about an hour.
#
# Open it in [Colab](https://colab.research.google.com/github/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/06_behavioral_cloning.ipynb) or [Kaggle](https://kaggle.com/kernels/welcome?src=https://github.com/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/06_behavioral_cloning.ipynb).

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" needs a GPU
seed = 0
num_processes = 1
output_dir = None  # None is a new folder under runs/
resume = None  # True goes on with the latest run of these settings, or loads it
overrides = {}  # such as {"level": "BabyAI-PickupLoc-v0"}, {"history": 3} or {"dagger.rounds": 4}
model = None  # a Hub id or a folder, encoder-decoder or causal; None is the profile's, google/flan-t5-small
data = None  # .npy pairs, or a table of prompts and actions; None is the bot's demonstrations
encoding = None  # of your text files, such as "cp1251"; None finds it out

# %%
import math
from dataclasses import asdict
from functools import cache, partial

import torch

from course_lib.classroom import plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson6_cloning as kit
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Keypad, Slider
from course_lib.core.pretrained import load_language_model
from course_lib.tasks.babyai.demonstrations import demonstrations, game_like, read_demonstrations
from course_lib.tasks.babyai.environment import ACTIONS
from course_lib.tasks.babyai.play import BOT, Remembering, at_random, level_seeds, outcomes, play

lesson = Lesson(
    "06_behavioral_cloning", kit.PROFILES, profile, seed, num_processes, output_dir, resume, overrides,
    edition=2, model=model, data=data, encoding=encoding,
)  # fmt: skip
config, game = lesson.config, lesson.config.game
if "data" in lesson.tables:
    examples = read_demonstrations(lesson.tables["data"], config.input_column, config.output_column)
    game = game_like(game, examples)
    n_episodes = len({example.episode for example in examples})
    print(f"{len(examples)} examples, in {n_episodes} episodes as far as can be told. The agent will play {game}.")
base = load_language_model(config.model, config.precision, seq2seq=True)

# %% [markdown]
# ## The game, and the game in words
#
# In **BabyAI** the agent is the red triangle. It gets a mission, such as *go to the blue box*, which here means: stand
# next to that box, facing it. It sees only the lit cells. A *level* is one layout with its mission. A success returns
# $1 - 0.9 \times$ the share of the 64 allowed steps that were used, and a failure returns 0.
#
# A language model never sees the picture. **BabyAI-Text** gives it the prompt below instead, and it answers with one of
# six actions. Play a level. Then choose another, press *restart*, and try it from the words alone: it is harder than it
# looks, and it is the task that we are setting.

# %%
test_levels = level_seeds("test", config.seed)[: config.n_levels]  # never trained on


def view_my_game(level, actions):
    return kit.view_level(game, test_levels.start + level, actions)


Explorer(view_my_game, level=Slider("level", range(10), 0), actions=Keypad("actions", ACTIONS))

# %% [markdown]
# Notice what the prompt leaves out. Directions are relative to the agent, and whatever is behind it is not mentioned.
# This is **partial observability**: what the agent sees is not a Markov state. An agent that sees only the present view
# cannot know that it has just turned away from an obstacle, and may turn straight back, for ever. The usual remedy is
# to put some history in the prompt. Earlier views are long, so we add only the last three actions, after `Did:`.
#
# ## The expert
#
# BabyAI comes with a bot, a hand-written planner that remembers what it has seen and searches for the shortest way. We
# let it play, and write down the prompts that it meets, each with the action that it took.
#
# The steps of one episode are nearly copies of each other. So we hold out whole *episodes*: a split by rows would test
# the model on what it had all but seen.

# %%
from course_lib.methods.evaluation import held_out_loss
from course_lib.tasks.babyai.examples import example_episodes, split_by_episode

if "data" not in lesson.tables:
    examples = demonstrations(game, config.n_examples + config.n_held_out, level_seeds("demonstrations", config.seed))
training, held_out = split_by_episode(examples, config.n_held_out, config.seed)
episodes, held_out_episodes = example_episodes(base, training), example_episodes(base, held_out)

counts = torch.tensor([sum(example.output == action for example in training) for action in ACTIONS])
figure, (left, right) = plots.panels(2, width=4.4, height=2.5)
left.barh(ACTIONS, counts)
left.invert_yaxis()
left.set_xlabel(f"examples, of {len(training)}")
right.hist(episodes.prompt_lengths, bins=25)
right.set(xlabel="tokens in a prompt", ylabel="examples")
figure

# %% [markdown]
# ## From a language model to an agent
#
# Our model, Flan-T5, has two halves. An *encoder* reads the prompt, and a *decoder* writes the answer. Left to write
# freely it might say anything, so we ask it a narrower question: how likely is each of the six answers? An action's
# **logit** $z_a$ is the sum of the log-probabilities that the model, $p$, gives its tokens $a_i$. The agent samples
# from the softmax of the six logits, at a temperature $T$.
#
# $$z_a = \sum_i \log p(a_i \mid \text{prompt}, a_{<i}), \qquad \pi(a \mid \text{prompt}) \propto e^{z_a / T}.$$
#
# ### Exercise 1: six actions (easy, 5 minutes)
#
# Each row holds one action's tokens, and is padded where the mask is false.


# %%
def my_choice_probabilities(log_probs, mask, temperature):  # [actions, tokens] twice; the result: [actions]
    raise NotImplementedError


choice_probabilities = kit.CHOICE_PROBABILITIES.check(my_choice_probabilities)
choice_probabilities

# %% [markdown]
# The plain way is to run the model on six copies of the prompt. But the prompt is some twenty times longer than an
# action, so the library reads it once, and branches only where the actions differ. Here are both ways, on the model
# before any training.

# %%
from course_lib.core.episodes import build_episodes
from course_lib.policies.agent import Agent, action_scores

untrained = Agent(base, ACTIONS, prompt_format=asdict(game))
prompt = training[0].input
six = build_episodes(base.encode_prompts([prompt] * 6), base.encode(ACTIONS), base.eos_id).to(base.device)
plain = choice_probabilities.function(six.at_positions(base.log_probs(six)), six.action_mask, 1.0)
table(
    ["", *ACTIONS],
    [["Six passes", *plain.tolist()], ["One pass", *untrained.action_probabilities([prompt])[0].tolist()]],
)

# %%
show_source(action_scores)

# %% [markdown]
# ## Training
#
# The loss is lesson 1's: $-\log p$ of each token of the expert's answer, its end-of-text token included. No reward is
# involved. On held-out examples we also report lesson 3's **perplexity**, now of the expert's tokens,
# $e^{\text{loss}}$: the model is as unsure as if it chose each token among that many equal options.
#
# ### Exercise 2: perplexity (easy, 5 minutes)


# %%
def my_perplexity(log_probs, mask):  # both [batch, tokens]; the result is one number
    raise NotImplementedError


kit.PERPLEXITY.check(my_perplexity)

# %% [markdown]
# Nearly all of the work is in reading prompts, so three things save time. A batch holds prompts of similar length. The
# lower half of the model stays frozen. And the first steps see only the shorter prompts, which are cheaper, and have
# fewer objects to confuse. (The encoder has the most to learn, so it has a learning rate of its own, `encoder_lr`.)
#
# **Predict before you run.** The perplexity will end close to 1, its least possible value. What share of the levels
# will the agent solve?

# %%
from course_lib.methods.cloning import fit_cloning

curves = {"loss": "training loss (nats a token)", "eval_loss": "held-out loss (nats a token)"}
with plots.live_curves(lesson.run, scale="log", **curves):
    cloned = fit_cloning(
        base, episodes, config.cloning, lesson.run,
        seed=config.seed, evaluate=partial(held_out_loss, episodes=held_out_episodes),
    )  # fmt: skip
clone = Agent(cloned, ACTIONS, prompt_format=asdict(game))

# %% [markdown]
# ## What the loss cannot tell us
#
# Now they play, on levels that training never saw. Beside the clone we put a *blind* player, who ignores the prompt and
# takes each action as often as the bot does. It has learned to spell the actions, and nothing else. The clone plays
# twice: once by sampling, and once *greedily*, always taking its likeliest action.

# %%
frequencies = (counts + 1) / (counts + 1).sum()
few_levels = test_levels[: config.n_hopeless_levels]
clone_player = Remembering(clone)

by_bot = play(game, BOT, test_levels)
played = {
    "Random": play(game, at_random, test_levels, label="Random play"),
    "Untrained": play(game, Remembering(untrained), few_levels, label="The untrained model plays"),
    "Blind": play(game, lambda prompts: frequencies.expand(len(prompts), -1), test_levels, label="Blind play"),
    "Clone": play(game, clone_player, test_levels, advised=True, label="The clone plays"),
    "Clone, greedy": play(game, partial(clone_player, temperature=0), test_levels, label="The clone plays"),
}
kit.plot_outcomes(played, by_bot)

# %%
first_loss, *_, last_loss = [
    record["eval_loss"] for record in lesson.run.log("cloning").read() if "eval_loss" in record
]
blind_loss = -sum(frequencies[ACTIONS.index(e.output)].log().item() for e in held_out) / held_out_episodes.n_actions
losses = {"Untrained": first_loss, "Blind": blind_loss, "Clone": last_loss, "Clone, greedy": last_loss}
table(
    ["Player", "Held-out loss", "Perplexity", "Success"],
    [(name, loss, math.exp(loss), outcomes(played[name])["success"]) for name, loss in losses.items()],
)

# %% [markdown]
# Down the first three rows, success does rise as the loss falls, but far from in proportion. The blind player's
# perplexity would be a triumph for any language model, because most tokens are easy: after *go* comes *forward*. Nearly
# all of the fall in the loss was spelling, and the skill is in the last few tenths.
#
# The last two rows are one model, with one loss. Greedy play is the best way to match the bot on
# held-out examples, and yet it solves fewer levels. Here are some of its failures.

# %%
worst = sorted(played["Clone, greedy"], key=lambda episode: episode.reward)[:4]
kit.plot_paths(game, worst)

# %% [markdown]
# A large ring is a cell in which it spent many steps. These failures are loops: round the same few cells, or left and
# right on the spot. Once a greedy agent meets a prompt in the same place for the second time, it must repeat itself for
# ever. An agent that samples will sooner or later do something else.
#
# ## Mistakes compound
#
# The loss is measured in the states that the *bot* reaches. The agent is judged in the states that *it* reaches. That
# mismatch is called **distribution shift**. Suppose that on the bot's path the agent errs with a small chance
# $\epsilon$, and that off the path it does not know the way back. Over $H$ steps,
#
# | Quantity | Why |
# |---|---|
# | It has left the path by step $t$ with a chance of about $\epsilon t$. | It has had $t$ chances to err. |
# | It spends about $\sum_t \epsilon t \approx \epsilon H^2 / 2$ steps off the path. | Add those chances up. |
# | If it did know the way back, it would spend only about $\epsilon H$. | Each mistake would then cost one step. |
#
# The held-out loss measures only $\epsilon$, so it cannot tell these two agents apart.
#
# We can watch it happen. While the clone played, we asked the bot at each step what it would have done. Call any other
# action a mistake.

# %%
kit.plot_compounding(played["Clone"])

# %% [markdown]
# Mistakes come in runs: most episodes have almost none, and a few have dozens. (Part of that is selection, since hard
# levels bring both the first mistake and the later ones. And some "mistakes" are harmless, such as looking left first
# where the bot looks right.)
#
# ## DAgger: ask about your own mistakes
#
# More demonstrations show more of the bot's path, and the bot is never stuck. **DAgger** (*dataset aggregation*) lets
# the *agent* play, and has the expert label the states that it reaches. Those labels join the old ones, the agent
# trains on them all, and we go round again.
#
# ### Exercise 3: DAgger's labels (medium, 10 minutes)
#
# In `states[t]` the agent took `actions[t]`, and the bot advised `advice[t]`, or `None` if it had no advice. Return the
# `(state, label)` pairs to train on, in order. Labels are expensive, so keep only the first for each state. Once your
# function is right, the training below uses it.


# %%
def my_bots_labels(states, actions, advice):  # three lists of one length
    raise NotImplementedError


bots_labels = kit.BOTS_LABELS.check(my_bots_labels)
bots_labels

# %% [markdown]
# DAgger gets more labels and more training, so of course it should beat the clone. The fair question is whether it
# beats a **control** that gets as many labels from the expert's own games.
#
# ### Where DAgger wins: a straight road
#
# First take a task in which the argument above holds exactly. A car starts in the middle lane of a road, and at each
# step steers left, straight on or right. Every step outside the middle lane costs 1. The expert steers toward the
# middle, so its own drives show only one thing: in the middle, go straight on.
#
# The learner is a table. In each lane it does what the labels say, and in a lane with no label it does what they say
# most often, much as a network would. To stand for a real learner's mistakes, it takes a wrong action at one step in a
# hundred. Both learners get the same number of labels. We train each with 40 seeds, and compute its cost exactly.
#
# **Predict.** On the expert's drives, the two have the same loss. How far apart will their costs be?

# %%
from course_lib.methods.evaluation import standard_error
from course_lib.tasks import road

error, horizon, seeds = 0.01, 64, range(40 * config.seed, 40 * config.seed + 40)
drivers = {
    name: [road.taught(bots_labels.function, error, horizon, one, expert_drives=name == "Control") for one in seeds]
    for name in ("Control", "DAgger")
}
costs = {name: torch.tensor([road.expected_cost(one, horizon) for one in several]) for name, several in drivers.items()}
saved = costs["Control"] - costs["DAgger"]
print(f"Mean cost: the control {costs['Control'].mean():.1f}, DAgger {costs['DAgger'].mean():.1f}.")
print(f"DAgger saves {saved.mean():.1f} ± {standard_error(saved):.1f}.")
kit.plot_road(drivers, error, horizon)

# %% [markdown]
# The two make their mistakes equally often. The control has never seen another lane, so after a mistake it drives
# straight on in the wrong one, and its cost grows as $H^2$. More demonstrations can never cure that. DAgger has been
# told what to do there, and steers back. Its cost grows only as $H$.
#
# ### Where it does not: BabyAI
#
# Now the same comparison for our agent, with as many labels and training steps on each side.

# %%
from course_lib.tasks.babyai.demonstrations import aggregate, dagger

show_source(aggregate, dagger)

# %% [markdown]
# **Predict.** Which of the two will solve more levels?

# %%
teach = partial(dagger, clone, training, game, config.dagger, lesson.run, seed=config.seed, labels=bots_labels.function)
agents = {"Control": teach(bot_plays=True), "DAgger": teach()}
players = {"Clone": clone_player} | {name: Remembering(agent) for name, agent in agents.items()}
for name in agents:
    played[name] = play(game, players[name], test_levels, label=f"{name} plays")
    played[f"{name}, greedy"] = play(game, partial(players[name], temperature=0), test_levels, label=f"{name} plays")
kit.plot_outcomes({name: played[name] for name in list(played)[3:]}, by_bot)

# %%
measured = {
    name: held_out_loss(agent.model, held_out_episodes) | outcomes(played[name]) for name, agent in agents.items()
}
gains = torch.tensor([new.reward - old.reward for new, old in zip(played["DAgger"], played["Control"], strict=True)])
print(f"Level by level, DAgger's return less the control's: {gains.mean():+.3f} ± {standard_error(gains):.3f}")
table(
    ["", "Held-out loss", "Success", "Mean return"],
    [(name, row["eval_loss"], row["success"], row["mean_return"]) for name, row in measured.items()],
)

# %% [markdown]
# Here DAgger gains nothing, and may even lose a little. The road shows why. There, one mistake led to a state unlike
# any in the demonstrations. Here, the bot starts anywhere, facing any way, so its games already show nearly every view
# that a lost agent can have. A wrong turn only starts a new, ordinary problem. And what is left is hard to teach: the
# bot remembers the whole level, so it may send a lost agent back to something of which the prompt holds no trace.
#
# So DAgger pays when the expert's data covers only a narrow path, and the learner is able to follow the advice.
#
# ## Inside an episode
#
# Step through the DAgger agent's games. They are ranked from its worst to its best, so the failures come first. Find
# the step at which one goes wrong, and ask whether *you* could have known better from the prompt alone. Then change the
# temperature, which plays the same level again.

# %%
ranked = sorted(played["DAgger"], key=lambda episode: episode.reward)


@cache  # so that stepping through an episode does not play it again
def replayed(rank, temperature):
    player = partial(players["DAgger"], temperature=temperature)
    return player, *play(game, player, [ranked[min(rank, len(ranked)) - 1].seed], advised=True)


def view_episode(rank, step, temperature):
    return kit.view_step(game, *replayed(rank, temperature), step - 1)


Explorer(
    view_episode,
    rank=Slider("rank", [1, 2, 3, 4, 5, 10, 30, 100, 200], 1),
    step=Slider("step", range(1, game.step_limit + 1), 1, stored=[2, 3, 4, 6, 8, 12, 20]),
    temperature=Slider("temperature", [0, 0.5, 1, 1.5, 2, 4], 1, stored=True),
)

# %% [markdown]
# ## A level that it never trained on
#
# The model knew English before we began. Does it know what to do when told to *pick up* a ball?

# %%
other = config.other_game(game)
transfer = {
    "Random": play(other, at_random, test_levels, label="Random play"),
    "DAgger": play(other, Remembering(agents["DAgger"]), few_levels, label="DAgger plays"),
}
kit.plot_outcomes(transfer, play(other, BOT, few_levels))

# %%
kit.plot_paths(other, transfer["DAgger"][:4])

# %% [markdown]
# It walks to the object, and then dithers beside it. *Pick up* hardly occurs in the bot's go-to games, so cloning has
# all but trained that action away. Some runs still hit on it after many steps, and others never do. Either way the
# return is far below the bot's. The agent learned the expert's habits, not its aims.
# `overrides = {"level": "BabyAI-PickupLoc-v0"}` teaches it this level instead.
#
# ## How this differs from the papers
#
# - Carta et al. clone 400,000 examples into `flan-t5-large`, with three observations and the list of actions in each
#   prompt, and in whole sentences: "You see a red ball 2 steps left". That is our `full` profile. Their main subject is
#   PPO in this game, with cloning for comparison.
# - Our prompts have one view and the last three actions, which is far shorter.
# - We freeze the embeddings and the lower half of the encoder and the decoder, and begin with short prompts.
# - Ross et al. train anew on the whole aggregate in each round, and may let the expert take a share of the moves. We go
#   on from the last weights, give the new labels more weight, and let the agent take every move.
#
# ## References
#
# - Ross and Bagnell (2010), *Efficient Reductions for Imitation Learning*, for the cost of $\epsilon H^2$.
# - Ross, Gordon and Bagnell (2011),
# [A Reduction of Imitation Learning and Structured Prediction to No-Regret Online Learning](https://arxiv.org/abs/1011.0686).
# - Chevalier-Boisvert et al. (2018),
#   [BabyAI: A Platform to Study the Sample Efficiency of Grounded Language Learning](https://arxiv.org/abs/1810.08272).
# - Carta et al. (2023),
# [Grounding Large Language Models in Interactive Environments with Online Reinforcement Learning](https://arxiv.org/abs/2302.02662).
#
# ## What we showed

# %%
at_its_temperature = play(game, partial(players["DAgger"], temperature=config.temperature), test_levels)
final, bot = measured["DAgger"] | outcomes(at_its_temperature), outcomes(by_bot)
kept = agents["DAgger"]
kept.sampling = kept.sampling.updated({"temperature": config.temperature})
others = {"random": "Random", "untrained": "Untrained", "clone": "Clone", "clone_greedy": "Clone, greedy"}
others |= {
    "control": "Control",
    "control_greedy": "Control, greedy",
    "dagger": "DAgger",
    "dagger_greedy": "DAgger, greedy",
}
success = {key: outcomes(played[name])["success"] for key, name in others.items()}
rescued = torch.tensor(
    [float(a.success - b.success) for a, b in zip(played["Clone"], played["Clone, greedy"], strict=True)]
)
on_path, off_path = kit.disagreement(played["Clone"], most=1)
lesson.finish(
    metrics={
        **final,
        "success_bot": bot["success"],
        "mean_return_bot": bot["mean_return"],
        **{f"success_{key}": value for key, value in success.items()},
        **{f"mean_return_{name.lower()}": outcomes(played[name])["mean_return"] for name in ("Clone", *agents)},
        "success_other_level": outcomes(transfer["DAgger"])["success"],
        "road_cost_control": costs["Control"].mean(),
        "road_cost_dagger": costs["DAgger"].mean(),
        "road_dagger_gain": saved.mean(),
        "road_dagger_gain_stderr": standard_error(saved),
    },
    claims={
        "A blind player has a perplexity under 1.5": math.exp(blind_loss) < 1.5,
        "With the same loss, the greedy clone solves fewer levels, by two standard errors": rescued.mean()
        > 2 * standard_error(rescued),
        "A mistake makes the next one at least twice as likely": off_path.mean() >= 2 * on_path.mean(),
        "On the road, DAgger beats its control by four standard errors": saved.mean() > 4 * standard_error(saved),
        "The final agent solves 96% of the levels or more": final["success"] >= 0.96,
        "Its return is 90% of the bot's or more": final["mean_return"] >= 0.9 * bot["mean_return"],
    },
    policy=kept,
)
