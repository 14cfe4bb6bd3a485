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
# # 7. Temperature: likely words, or likely texts?
#
# **Turn the temperature down, and a model picks likelier words. Why does that not give its likeliest texts, and what
# would?**
#
# Every sampler has a temperature, and it acts on one token at a time. It cannot see that today's safe word leads to
# tomorrow's muddle. *Long-horizon temperature scaling* (LHTS) trains a model that can.
#
# By the end you will be able to
#
# - show by hand where per-token temperature goes wrong;
# - derive LHTS as weighted cloning, and say what its baseline, horizon and clip each cost;
# - judge a sampler by likelihood *and* diversity, with intervals.
#
# Running it all takes about 3 minutes on two cores with bf16 (longer without), and 3 GB. It uses `distilgpt2`.
# Reading, with the exercises, takes about an hour.
#
# Open it in [Colab](https://colab.research.google.com/github/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/07_temperature.ipynb) or [Kaggle](https://kaggle.com/kernels/welcome?src=https://github.com/YOUR_ACCOUNT/rl-workbook/blob/main/notebooks/07_temperature.ipynb).

# %% tags=["parameters"]
profile = "laptop"  # "smoke" only checks that every cell runs; "full" needs a GPU
seed = 0
num_processes = 1
output_dir = None  # None is a new folder under runs/
resume = None  # True goes on with the latest run of these settings, or loads it
overrides = {}  # such as {"temperature": 0.8, "horizon": 4} for the text, or {"walks.clip": 1} for the walks
model = None  # a Hub id or a folder; None is the profile's, distilbert/distilgpt2
data = None  # a corpus: a file, folder or Hub id with a "text" column; None is the model's own samples
encoding = None  # of your text files, such as "cp1251"; None finds it out

# %%
from functools import cache

import numpy as np
import torch

from course_lib.classroom import plots
from course_lib.classroom.lesson import Lesson
from course_lib.classroom.lessons import lesson7_temperature as kit
from course_lib.classroom.text import show_source, table
from course_lib.classroom.widgets import Explorer, Slider, TextBox
from course_lib.core.pretrained import load_language_model
from course_lib.data.corpus import Corpus
from course_lib.methods.lhts import check_lhts

lesson = Lesson(
    "07_temperature", kit.PROFILES, profile, seed, num_processes, output_dir, resume, overrides,
    edition=2, model=model, data=data, encoding=encoding,
)  # fmt: skip
config = lesson.config

# The second half needs these. Checking them now means that a mistake shows at once.
corpus = Corpus(lesson.tables["data"], config.text_column) if "data" in lesson.tables else None
base = load_language_model(config.model, config.precision)
check_lhts(config.lhts, base, kit.TRAINING_OPENINGS, corpus)
base.check_length(max(map(len, base.encode_prompts(kit.HELD_OUT_OPENINGS))), config.max_new_tokens, "An opening")
if corpus:
    print("The corpus:", corpus.report)

# %% [markdown]
# ## Two words, by hand
#
# A tiny model finishes the sentence *The weather is* in two words.
#
# ```
#                      ┌─ 1/3 ─ hot       0.2
#         ┌─ 0.6 ─ very ─ 1/3 ─ cold      0.2
#   is ───┤            └─ 1/3 ─ wet       0.2
#         └─ 0.4 ─ fine ── 1 ── today     0.4
# ```
#
# The likeliest first word is *very*. The likeliest sentence is *fine today*, by a factor of two.
#
# A temperature $T$ raises each probability to the power $1/T$, and normalises. We could do that to the probability
# $p(x)$ of each whole sentence $x$, which gives the **tempered distribution**, this lesson's aim:
#
# $$p_T(x) \;\propto\; p(x)^{1/T}.$$
#
# A sampler does it to each word in turn instead.
#
# ### Exercise 1: per-token temperature (easy, 5 minutes)
#
# Each row holds the probabilities of the next token in one state.


# %%
def my_per_token_temperature(policy, temperature):  # policy and the result: [states, tokens]
    raise NotImplementedError


per_token = kit.PER_TOKEN_TEMPERATURE.check(my_per_token_temperature)
per_token

# %% [markdown]
# **Predict before you run.** As $T$ falls toward 0, what happens to the chance of *fine today* under each kind?

# %%
first_word, sentences = torch.tensor([[0.6, 0.4]]), torch.tensor([[0.2, 0.2, 0.2, 0.4]])
temperatures = np.linspace(0.05, 1.5, 59)
by_token = [float(per_token.function(first_word, t)[0, 1]) for t in temperatures]  # "today" is then certain
by_sentence = [float(per_token.function(sentences, t)[0, 3]) for t in temperatures]  # a sentence as one big token

figure, (ax,) = plots.panels(1, width=5.5, height=2.8)
ax.plot(temperatures, by_sentence, label="temperature on sentences", **plots.EXACT)
ax.plot(temperatures, by_token, color=plots.ORANGE, label="temperature on tokens")
ax.set(xlabel="temperature T", ylabel="chance of “fine today”")
ax.legend()
figure

# %% [markdown]
# They go opposite ways. At $T = 0.5$, the words give *fine* $0.16 / (0.36 + 0.16) = 0.31$, and the sentences give it
# $0.16 / (3 \times 0.04 + 0.16) = 0.57$. Per-token temperature is **myopic**: it favours *very*, and never learns that
# *very* is about to split three ways.
#
# ## The same gap on the walks
#
# Lesson 1's walker chose evenly among its edges, and temperature does nothing to an even choice. So this one has
# habits. We clone its walks into a transformer, and call that the **base model**, $p$. From here on it is frozen, and
# its probabilities are the truth. (The library calls it the `scorer`.) We can list every walk, so we know $p_T$
# exactly.

# %%
from course_lib.methods.cloning import fit_cloning
from course_lib.tasks.walks import solver
from course_lib.tasks.walks.frontier import start_prompts
from course_lib.tasks.walks.graph import random_graph
from course_lib.tasks.walks.language import network_policy, walk_transformer
from course_lib.tasks.walks.tempering import AllWalks, uneven_chances

graph = random_graph(config.seed)
habitual = graph.random_walks(config.n_walks, config.seed, uneven_chances(graph, config.seed))
untrained = walk_transformer(graph, config.transformer, config.seed)
scorer = fit_cloning(untrained, habitual, config.cloning, lesson.run, stage="scorer", seed=config.seed)

walks, cold = AllWalks(graph, network_policy(scorer, graph)), config.walks.temperature
myopic = per_token.function(walks.scorer, cold)
target = solver.tempered_policy(graph.histories, walks.scorer, cold)
gaps = (walks.probabilities(target) - walks.probabilities(myopic)).abs()
clearest = int(walks.starts[gaps.argmax()])  # the start at which the two differ most
kit.plot_whole_walks(walks, clearest, cold)

# %% [markdown]
# The orange bars should reach the black marks, and they do not. The legend has the whole gap: $\mathrm{KL}(p_T \,\|\,
# \text{sampler})$ over all walks, averaged over the starts. With the distribution that we want on the left, this is a
# *forward* KL, which is large if the sampler misses any walk that $p_T$ likes. It is the one that cloning minimises.
#
# ## Learning $p_T$ by weighted cloning
#
# If we had samples of $p_T$, we could clone them into a new model $q$. We have only samples of $p$. But
# $p(x)^{1/T} = p(x) \cdot p(x)^{1/T - 1}$, so we can use importance sampling, as in lesson 4. A sample of $p$ can stand
# in for one of $p_T$ if it gets an **importance weight**:
#
# $$\mathbb{E}_{x \sim p_T}[-\log q(x)] \;\propto\; \mathbb{E}_{x \sim p}\big[\,p(x)^{1/T - 1} \cdot -\log q(x)\,\big].$$
#
# Here $\mathbb{E}_{x \sim p}$ is the mean over samples of $p$. Now look at one token $x_t$. What $q$ learns after a
# given beginning depends only on how the weights *compare* among the texts with that beginning. Any factor that they
# all share can go. That lets us drop the likelihood of the tokens before $t$, and keep the **suffix sum** $S_t$, the
# log-likelihood from $t$ on. We can also subtract a **baseline** $b_t$, the mean of $S_t$ over the texts. The token's
# weight is then
#
# $$w_t = \exp\big((1/T - 1)(S_t - b_t)\big), \qquad S_t = \sum_{i \ge t} \log p(x_i \mid x_{<i}).$$
#
# So a token is copied eagerly if it, *and what followed it*, was likelier than usual. The sum may also stop after
# `horizon` tokens, and the exponent may be capped at `clip`. We will see why in a moment.
#
# ### Exercise 2: suffix sums (medium, 10 minutes)
#
# The horizon counts the token itself, and `None` means all the rest. Padding holds zeros. Once your functions are
# right, the training below uses them.


# %%
def my_suffix_sums(log_probs, horizon):  # log_probs and the result: [batch, time]
    raise NotImplementedError


suffix_sums = kit.SUFFIX_SUMS.check(my_suffix_sums)
suffix_sums

# %% [markdown]
# ### Exercise 3: the weights (easy, 5 minutes)
#
# `centred` is $S_t - b_t$. `clip` is the largest *exponent* allowed, or `None` for no limit.


# %%
def my_importance_weights(centred, temperature, clip):  # centred and the result: [actions]
    raise NotImplementedError


importance_weights = kit.IMPORTANCE_WEIGHTS.check(my_importance_weights)
importance_weights

# %% [markdown]
# Here is the rest of the method. The loss also has a KL term, which pulls $q$ back toward the base model at every
# position. We leave it off on the walks.

# %%
from course_lib.methods.lhts import centred_suffixes, lhts_terms

show_source(centred_suffixes, lhts_terms)


# %%
class MyLHTS(kit.SharedSamplesLHTS):  # with your functions, once they are right
    suffix_sums = staticmethod(suffix_sums.function)
    importance_weights = staticmethod(importance_weights.function)


def train_for(temperature):
    def grade(policy):
        return {"exact_kl": walks.kl_from_target(network_policy(policy.model, graph), temperature)}

    policy = MyLHTS(
        scorer,
        config.walks.updated({"temperature": temperature}),
        prompts=start_prompts(graph),
        seed=config.seed,
        evaluate=grade,
    ).fit(lesson.run, f"walks-{temperature:g}")
    return network_policy(policy.model, graph)


with plots.live_curves(lesson.run, scale="log", exact_kl="KL(tempered ‖ model), exact"):
    trained = {cold: train_for(cold)}
trained |= {temperature: train_for(temperature) for temperature in config.other_walk_temperatures}
exact_kl = {"myopic": walks.kl_from_target(myopic, cold), "lhts": walks.kl_from_target(trained[cold], cold)}

# %% [markdown]
# The trained model is sampled at temperature 1: its temperature is in its weights. That is also its drawback, since
# each $T$ takes a run of its own. We made three. Move the slider to find them, and to see what happens above $T = 1$.


# %%
def view_walks(temperature, start):
    return kit.plot_whole_walks(walks, start, temperature, trained.get(temperature))


Explorer(
    view_walks,
    temperature=Slider("temperature", [0.2, 0.35, 1, 1.4, 4, *trained], cold, stored=True),
    start=Slider("start node", range(1, graph.n_nodes), clearest),
)

# %% [markdown]
# ## The price: variance
#
# Importance weights are right on average, but if a few samples carry most of the weight, the rest were drawn in vain.
# The **effective sample size** (ESS) says what a batch is worth. As a fraction of the batch, it is
# $\mathbb{E}[w]^2 / \mathbb{E}[w^2]$. At 10%, a thousand weighted samples are about as good as a hundred plain ones.

# %%
kit.plot_weights(walks, config.walks)

# %% [markdown]
# And these walks have at most nine moves. The log-weight is a sum, so its variance grows with the length, and the
# weights themselves spread exponentially. For a page of text, one sample would outweigh all the others.
#
# Three settings change the weights: the baseline, the horizon and the clip. On the graph we can compute the ESS of each
# choice, and what it would converge to after endless training. How far that is from $p_T$ is its **bias**.
#
# **Predict.** Two of the three trade bias for a higher ESS. Which one does neither?

# %%
remedies = {"baseline": ["none", "position", "per_token"], "horizon": [1, 2, 4, 6, None], "clip": [0, 0.5, 1, 2, None]}
kit.plot_trade_offs(walks, config.walks, remedies)

# %% [markdown]
# - The **baseline** by position adds no bias. It is shared by all the texts with one beginning, so it cancels. Nor does
#   it reduce the variance: here it even lowers the ESS. Its job is to put the positions on one scale. Without it, early
#   tokens, whose suffixes are long, get next to no weight and are hardly trained, and no one clip could suit them all.
#   The third bar is a tempting variant, which subtracts the mean from each token before summing. A longer text then has
#   more added back. That offsets the liking of $p_T$ for short texts, which you may want, but it is another
#   distribution.
# - The **horizon** sets how far ahead a weight looks. At 1, the weight is the token's own $p^{1/T-1}$, and LHTS *is*
#   per-token temperature. Each further token lowers the bias, and lowers the ESS.
# - The **clip** trims the largest weights. Those belong to the likeliest texts, so those texts end up with less
#   probability than $p_T$ gives them. Training logs the *clip fraction*: the share of the weights that were trimmed.
#
# ## You have met this before
#
# Lesson 4's objective, $\mathbb{E}[R] - c\,\mathrm{KL}(q \,\|\, p)$, has the optimum $q^* \propto p\, e^{R/c}$. Take
# the base model's own log-likelihood as the reward, $R = \log p(x)$. Then
#
# $$q^*(x) \;\propto\; p(x)^{1 + 1/c}, \qquad \text{which is } p_T \text{ for } c = \frac{T}{1 - T}.$$
#
# So below $T = 1$, LHTS is RL with a KL penalty, or *KL-regularised* RL. Each of its parts has a counterpart there.
#
# - Each token's reward is its own $\log p$, so the suffix sum $S_t$ is the return to go, $G_t$.
# - $b_t$ is the mean of that return. So it is a value function, but one that knows only the position.
# - The horizon, like a discount, makes distant rewards count for less. It counts the near ones in full, and the rest
#   not at all.
#
# PPO would reach this optimum on-policy, by a gradient on its own samples. LHTS reaches it off-policy, by reweighting
# the reference's samples. We can check the equivalence: the solver that drew lesson 4's frontier should give exactly
# $p_T$.

# %%
log_p = torch.where(walks.scorer > 0, walks.scorer.log(), 0.0)
optimum, _ = solver.regularised_optimum(graph.histories, walks.scorer, kl_coef=3, reward=log_p)  # so T = 0.75

powers = walks.probabilities(walks.scorer) ** (1 / 0.75)
by_definition = powers / torch.bincount(walks.starts, powers)[walks.starts]
difference = float((walks.probabilities(optimum) - by_definition).abs().max())
print(f"Over all {len(powers)} walks, the largest difference in probability is {difference:.0e}.")

# %% [markdown]
# ## The same code, in English
#
# Now the base model is `distilgpt2`, and $q$ is a LoRA adapter on it. The training text is the base model's own
# continuations of a few everyday prompts, each read once. English tokens vary far more in likelihood than moves do, so
# we use a mild $T$, a short horizon, a clip, and a little of the KL term.
#
# Any fine-tuning might change the samples a little. So, as in lesson 6, we also train a **control**: on the same text,
# but at $T = 1$, where every weight is 1.

# %%
written = None if corpus else kit.shared_samples(base, config)
options = {"prompts": kit.TRAINING_OPENINGS, "corpus": corpus, "written": written, "seed": config.seed}
control = MyLHTS(base, config.lhts.updated({"temperature": 1}), **options).fit(lesson.run, "control")

curves = {
    "kl": "KL from the base (nats a token)",
    "effective_share": "ESS, as a fraction",
    "clipped_share": "clip fraction",
}
with plots.live_curves(lesson.run, **curves):
    policy = MyLHTS(base, config.lhts, **options).fit(lesson.run)
policy.sampling = policy.sampling.updated({"max_new_tokens": config.max_new_tokens})

# %% [markdown]
# Likelihood alone is easy to win: a model that writes one dull text for ever has plenty. So we plot it against
# diversity, on held-out prompts. (`loglik` is the base model's log-likelihood of a sample, for each token.) Each model
# can be given a per-token temperature as well, which traces out a curve. Distinct-2 looks at words, and cannot see a
# run of blank lines. So we add **repetition**: the share of a text's pairs of tokens that it has used before.
#
# **Predict.** At the same diversity, will LHTS be above per-token temperature?

# %%
from course_lib.policies.text_policy import TextPolicy
from course_lib.tasks.sentiment import repeat_to

prompts, plain = repeat_to(kit.HELD_OUT_OPENINGS, config.n_samples), TextPolicy(base, policy.sampling)


def curve_of(one, temperatures):
    settings = {"max_new_tokens": config.max_new_tokens, "label": "Sampling"}
    return {t: kit.measure_samples(one, base, prompts, temperature=t, **settings) for t in temperatures}


cooling = sorted({1, *config.token_temperatures}, reverse=True)
scorer_curve, lhts_curve, control_curve = (
    curve_of(plain, cooling),
    curve_of(policy, cooling[:-1]),
    curve_of(control, [1]),
)
kit.plot_likelihood_against_diversity(
    {
        "the base model, at each per-token T": scorer_curve,
        "LHTS, at each per-token T": lhts_curve,
        "control": control_curve,
    }
)

# %%
from course_lib.methods.evaluation import standard_error

rows = {"The base model": scorer_curve[1], "Control": control_curve[1], "LHTS": lhts_curve[1]}
rows |= {f"Per-token T = {t:g}": samples for t, samples in scorer_curve.items() if t != 1}
names = ("loglik", "distinct2", "repetition", "length")
table(["", *names], [(row, *(samples.metrics[name] for name in names)) for row, samples in rows.items()])

# %%
before, after = scorer_curve[1], lhts_curve[1]
gain_stderr = standard_error(after.loglik - before.loglik)
lead, lead_stderr = kit.lead_at_equal_diversity(after, list(scorer_curve.values()))
verdict = "ahead of" if lead > 2 * lead_stderr else "behind" if lead < -2 * lead_stderr else "not to be told from"
print(f"LHTS gains {(after.loglik - before.loglik).mean():+.2f} ± {gain_stderr:.2f} nats a token on the base model.")
print(f"At equal distinct-2 it is {verdict} per-token temperature: {lead:+.2f} ± {lead_stderr:.2f} nats a token.")

# %% [markdown]
# LHTS does raise the likelihood, and the control shows that the weights did it. But at this scale it does not clearly
# beat plain per-token temperature. At equal distinct-2 it leads, but at equal repetition it is *behind*: a
# per-token T between 0.8 and 0.9 gives the same likelihood with less repetition, and takes no training at all.
#
# Look for the cause in the samples below. Once `distilgpt2` has written a few blank lines, more of them are almost
# certain. A method with foresight finds that cheap stretch, and steers toward it, just as it favoured short walks on
# the graph. It is doing what we asked: the likeliest text is not the best, and likelihood can be hacked like any other
# reward.
#
# All three columns use the same random numbers.


# %%
@cache  # the middle column does not change with the slider
def three_samples(one, prompt, temperature):
    return kit.measure_samples(one, base, [prompt] * 3, temperature=temperature)


def view_samples(prompt, temperature):
    columns = {
        f"Per-token T = {temperature:g}": (plain, temperature),
        "LHTS": (policy, 1),
        "Both": (policy, temperature),
    }
    samples = {name: three_samples(one, prompt, t) for name, (one, t) in columns.items()}
    return kit.side_by_side(prompt, samples)


Explorer(
    view_samples,
    prompt=TextBox("prompt", kit.HELD_OUT_OPENINGS[0]),
    temperature=Slider("per-token T", [0, 0.5, 0.7, 0.8, 0.9, 1], 0.8, stored=True),
)

# %% [markdown]
# ## Other text to train on
#
# The derivation needed samples of the frozen $p$. Two other sources are on offer, and each changes what $q$ converges
# to.
#
# - A **corpus** (`data=`) is cheap, since nothing is sampled. Its texts come from people, and not from $p$, so $q$
#   learns the corpus reweighted by $p^{1/T-1}$. `{"source": "mix"}` makes one batch in five a sample.
# - Samples of the **moving** $q$ (`{"sample_from": "model"}`) get the same weights again and again. Each round sharpens
#   the last, and $q$ slides toward its single likeliest text.
#
# ## How this differs from the paper
#
# - Shih et al. tell one model its temperature through an embedding, and train it for many at once. We train one for
#   each temperature.
# - They fine-tune all of GPT-2 on a web corpus, as our `full` profile does. We train an adapter on some thousand
#   samples.
# - They also temper diffusion models, which have no tokens to be myopic about.
#
# ## References
#
# - Shih, Sadigh and Ermon (2023), [Long Horizon Temperature Scaling](https://arxiv.org/abs/2302.03686).
# - Holtzman et al. (2019), [The Curious Case of Neural Text Degeneration](https://arxiv.org/abs/1904.09751), on why the
#   likeliest text is not the best.
#
# ## What we showed

# %%
over_control = after.loglik - control_curve[1].loglik
rival = min(
    (one.metrics for one in scorer_curve.values()), key=lambda one: abs(one["loglik"] - after.metrics["loglik"])
)
lesson.finish(
    metrics={
        "exact_kl_myopic": exact_kl["myopic"],
        "exact_kl_lhts": exact_kl["lhts"],
        "loglik_base": before.metrics["loglik"],
        "loglik_control": control_curve[1].metrics["loglik"],
        "loglik_lhts": after.metrics["loglik"],
        "loglik_gain_stderr": gain_stderr,
        "lead_at_equal_diversity": lead,
        "lead_stderr": lead_stderr,
        **{f"{name}_base": before.metrics[name] for name in names[1:]},
        **{name: after.metrics[name] for name in names[1:]},
        "loglik_per_token": rival["loglik"],
        "repetition_per_token": rival["repetition"],
        "clipped_share": np.mean([record["clipped_share"] for record in lesson.run.log("lhts").read()]),
    },
    claims={
        "On the walks, LHTS is ten times closer to the tempered distribution": exact_kl["lhts"]
        <= exact_kl["myopic"] / 10,
        "That distribution is the optimum of KL-regularised RL": difference < 1e-4,
        "On text, likelihood rises by over three standard errors": (after.loglik - before.loglik).mean()
        > 3 * gain_stderr,
        "It beats the control by over three standard errors": over_control.mean() > 3 * standard_error(over_control),
        "It keeps at least 90% of distinct-2": after.metrics["distinct2"] >= 0.9 * before.metrics["distinct2"],
        "But at the nearest likelihood, per-token temperature repeats itself less": rival["repetition"]
        < after.metrics["repetition"],
    },
    policy=policy,
)
