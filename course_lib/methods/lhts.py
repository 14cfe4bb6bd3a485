"""Long-horizon temperature scaling (Shih, Sadigh and Ermon 2023, arXiv 2302.03686).

Departures from the paper:
- Training starts from per-token temperature, and learns only the rest. `start="base"` is the paper's form.
- A model is trained for one temperature, and is not told of it.
- The default text is sampled from the frozen start, and then the target is exactly p(x)^(1/T).
- The baseline is a running mean of whole suffixes, by position, so it does not depend on a text's length.

A copy q of a frozen model p, the `scorer`, clones text that is weighted by p^(1/T) over the chance of sampling it. For
a sample of p, each token adds a factor p^(1/T − 1). At per-token temperature it adds its state's Z = Σ p^(1/T).
Column t of a tensor is a response's token t, and padding holds zeros.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn

from course_lib.core.chat import prompt_tokens
from course_lib.core.episodes import Episodes, returns_to_go
from course_lib.core.errors import WorkbookError
from course_lib.core.fast.caches import ScoredStates
from course_lib.core.fast.gradients import cloning_and_kl
from course_lib.core.models import LanguageModel
from course_lib.core.sampler import Step, sample
from course_lib.data.corpus import Corpus, Passages
from course_lib.methods.cloning import cloning_loss
from course_lib.methods.learner import Learner, TuningConfig, shuffled_rows
from course_lib.policies.adapters import adapter_dropout
from course_lib.policies.text_policy import N_SAMPLES, Sampling, sample_table
from course_lib.runtime.config import Count, NonNegative, Positive, Share
from course_lib.runtime.trainee import Terms, Update

Baseline = Literal["position", "per_token", "none"]


@dataclass(frozen=True)
class LHTSConfig(TuningConfig):
    steps: Count = 60

    temperature: Positive = 0.9  # of whole texts; 1 is plain cloning
    start: Literal["per_token", "base"] = "per_token"  # the scorer at per-token `temperature`, or as it is
    horizon: Count | None = 8  # tokens that a weight looks at, its own included; None is all the rest
    clip: NonNegative | None = 3.0  # the largest log-weight
    kl_weight: NonNegative = 0.05  # of the KL from the start
    baseline: Baseline = "position"  # "per_token" also offsets the pull toward short texts, and so moves the target
    baseline_decay: Share = 0.98  # how much of the running mean's past is kept at each step
    source: Literal["auto", "samples", "corpus", "mix"] = "auto"  # "auto" is the corpus, if there is one
    sample_from: Literal["scorer", "model"] = "scorer"  # the moving "model" compounds toward its likeliest text
    sample_every: Annotated[int, Field(ge=2)] = 5  # in the mix, one batch in so many is sampled
    context: Annotated[int, Field(ge=2)] = 32  # the most tokens in an episode, its prompt included

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings() | {"sort_batches": "each batch is made anew"}
        if self.source != "mix":
            unused["sample_every"] = "source is not 'mix'"
        if self.source == "corpus":
            unused["sample_from"] = "source is 'corpus'"
        if self.baseline == "none":
            unused["baseline_decay"] = "baseline is 'none'"
        return unused


def at_temperature(model: LanguageModel, temperature: float) -> LanguageModel:
    """Return a model whose logits are `model`'s over `temperature`. It shares all but the output layer."""
    tempered = model.sharing_weights()
    output = copy.deepcopy(model.network.get_output_embeddings())
    for weight in output.parameters():
        weight.data /= temperature
    tempered.network.set_output_embeddings(output)
    config = tempered.network.config.get_text_config()
    config.tie_word_embeddings = tempered.network.config.tie_word_embeddings = False
    if getattr(config, "final_logit_softcapping", None):  # Gemma's cap on the logits
        config.final_logit_softcapping /= temperature
    if not model.has_linear_output:
        check_tempered(tempered, model, temperature)
    return tempered


@torch.no_grad()
def check_tempered(tempered: LanguageModel, model: LanguageModel, temperature: float) -> None:
    """Refuse unless the logits after a few tokens are `model`'s over `temperature`, up to bf16's rounding."""
    tokens = model.embeddings.new_tensor([0, 1], dtype=torch.long)
    hidden = 8 * model.hidden(tokens[None], None)[0]  # large states reveal a cap that these tokens may not reach
    wanted = model.logits(hidden, tokens) / temperature
    if (tempered.logits(hidden, tokens) - wanted).norm() > 0.02 * wanted.norm():
        raise WorkbookError(
            "This model bends its logits after its output layer, so a temperature cannot go into its weights. "
            "Set start='base', the paper's form."
        )


def suffix_sums(log_probs: Float[Tensor, "batch time"], horizon: int | None) -> Float[Tensor, "batch time"]:
    """Return S_t: the sum over `horizon` tokens from t on, its own included; or over all the rest, given None."""
    to_the_end = returns_to_go(log_probs)
    if horizon is None or horizon >= log_probs.shape[1]:
        return to_the_end
    return to_the_end - F.pad(to_the_end[:, horizon:], (0, horizon))


def centred_suffixes(
    log_probs: Float[Tensor, "batch time"],
    mask: Bool[Tensor, "batch time"],
    horizon: int | None,
    baseline: Baseline,
    mean: Callable[[Float[Tensor, "batch time"], Bool[Tensor, "batch time"]], Float[Tensor, "time"]],
    suffix_sums: Callable[..., Tensor] = suffix_sums,
) -> Float[Tensor, "batch time"]:
    """Return S_t − b_t. `mean` gives the usual value at each position."""
    if baseline == "per_token":
        return suffix_sums((log_probs - mean(log_probs, mask)) * mask, horizon)
    suffixes = suffix_sums(log_probs, horizon)
    return suffixes - mean(suffixes, mask) if baseline == "position" else suffixes


def importance_weights(
    centred: Float[Tensor, "actions"], temperature: float, clip: float | None
) -> Float[Tensor, "actions"]:
    """Return exp(min(clip, (1/T − 1)·(S − b)))."""
    log_weights = (1 / temperature - 1) * centred
    return (log_weights if clip is None else log_weights.clamp(max=clip)).exp()


class RunningMean(nn.Module):
    """A mean at each position, over the texts that long. It lives in buffers, so that checkpoints hold it."""

    total: Float[Tensor, "longest"]
    count: Float[Tensor, "longest"]

    def __init__(self, longest: int, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("total", torch.zeros(longest))
        self.register_buffer("count", torch.zeros(longest))

    def forward(self, values: Float[Tensor, "batch time"], mask: Bool[Tensor, "batch time"]) -> Float[Tensor, "time"]:
        """Take this batch in, and return the mean so far."""
        total, count = self.total[: mask.shape[1]], self.count[: mask.shape[1]]
        total.mul_(self.decay).add_((values * mask).sum(0).to(total))
        count.mul_(self.decay).add_(mask.sum(0).to(count))
        return (total / count.clamp(min=1)).to(values)


def check_lhts(
    config: LHTSConfig, scorer: LanguageModel, prompts: Sequence[Any], corpus: Corpus | Episodes | None
) -> None:
    """Refuse settings that do not suit the scorer, the prompts or the corpus."""
    if not isinstance(corpus, Corpus | Episodes | None):
        raise WorkbookError("LHTS takes a Corpus or Episodes. For a table, a file or texts, use course_lib.train_lhts.")
    if any(max(len(prompt), 1) >= config.context for prompt in prompt_tokens(scorer, prompts)):
        raise WorkbookError(f"A prompt fills the whole context of {config.context} tokens. Raise context.")
    if config.context > scorer.context:
        raise WorkbookError(f"context is {config.context}, beyond the model's limit of {scorer.context}. Lower it.")
    if config.source in ("corpus", "mix") and corpus is None:
        raise WorkbookError(f"source is {config.source!r}, which needs a corpus. Give one as data.")
    if config.source == "samples" and corpus is not None:
        raise WorkbookError("source is 'samples', which would ignore the data. Set it to 'corpus' or 'mix'.")


class LHTS(Learner):
    """Tune a copy of `scorer` for a `temperature` of whole texts, on continuations of `prompts` or a `corpus`."""

    name = "lhts"
    defaults = LHTSConfig()
    config: LHTSConfig
    spread_of = ("weight",)

    suffix_sums = staticmethod(suffix_sums)
    importance_weights = staticmethod(importance_weights)

    def __init__(
        self,
        scorer: LanguageModel,
        config: Any = None,
        *,
        prompts: Sequence[Any] = ("",),
        corpus: Corpus | Episodes | None = None,
        **options: Any,
    ) -> None:
        super().__init__(scorer, config, **options)
        config = self.config
        check_lhts(config, scorer, prompts, corpus)
        self.prompts = [prompt or [scorer.eos_id] for prompt in prompt_tokens(scorer, prompts or [""])]
        self.corpus = corpus  # documents, which are cut into passages; or episodes, which have their own prompts
        # A corpus, a mix and the moving model's samples count as samples of p, and get the paper's weights.
        self.samples_start = self.start_temperature != 1 and corpus is None and config.sample_from == "scorer"
        self.passages = Passages(corpus, scorer, config.context, self.seed) if isinstance(corpus, Corpus) else None
        self.sampling = Sampling(max_new_tokens=config.context - max(map(len, self.prompts)), seed=self.seed)
        self.scorer_states = ScoredStates(scorer, config.microbatch_size)

    def build(self, base: LanguageModel) -> None:
        self.start_temperature = self.config.temperature if self.config.start == "per_token" else 1
        super().build(base if self.start_temperature == 1 else at_temperature(base, self.start_temperature))
        self.reference = base.requires_grad_(False)
        self.baselines = RunningMean(self.config.context, self.config.baseline_decay)

    def step(self, number: int, update: Update) -> dict[str, float]:
        config = self.config
        episodes = self.texts(number) if self.samples_start else self.scorer_states.scored(self.texts(number))
        scores, mask = episodes.by_response(episodes.note("soft_log_prob" if self.samples_start else "log_prob"))
        sums = self.later_sums if self.samples_start else self.suffix_sums
        centred = centred_suffixes(scores, mask, config.horizon, config.baseline, self.baselines, sums)[mask]
        weights = self.importance_weights(centred, config.temperature, config.clip)
        if not weights.square().sum().isfinite():
            raise WorkbookError("The weights overflow. Bring temperature nearer to 1, or set a clip or a horizon.")

        update(episodes.with_notes(weight=episodes.at_positions(weights)))
        is_clipped = weights < self.importance_weights(centred, config.temperature, None)
        return {
            "loglik": float(episodes.note("log_prob").mean()),
            "effective_share": float(weights.mean() ** 2 / weights.square().mean()),
            "clipped_share": float(is_clipped.float().mean()),
        }

    def later_sums(self, scores: Float[Tensor, "batch time"], horizon: int | None) -> Float[Tensor, "batch time"]:
        """Return suffix sums without a state's own term, which is the same whatever token is taken there."""
        return self.suffix_sums(scores, horizon) - scores

    def texts(self, number: int) -> Episodes:
        """Return the batch of step `number`: from the corpus, or sampled."""
        config, size = self.config, self.config.batch_size
        is_mix = config.source == "mix"
        if self.corpus is None or (is_mix and number % config.sample_every == 0):
            return self.sampled_texts(number, size)

        corpus_step = number - number // config.sample_every if is_mix else number
        if isinstance(self.corpus, Episodes):
            return self.corpus[shuffled_rows(len(self.corpus), size, corpus_step, self.seed)]
        assert self.passages is not None
        return self.passages.take((corpus_step - 1) * size, size)

    def sampled_texts(self, number: int, size: int) -> Episodes:
        prompts = [self.prompts[row] for row in shuffled_rows(len(self.prompts), size, number, self.seed)]
        model = self.reference if self.config.sample_from == "scorer" else self.model
        options: dict[str, Any] = {"max_new_tokens": self.sampling.max_new_tokens, "seed": (self.seed, number)}
        if self.samples_start:
            options |= {"temperature": self.start_temperature, "observe": self.observe}
        batch_size = 8 * (self.config.microbatch_size or size)  # a cache of keys and values is smaller than activations
        return sample(model, prompts, batch_size=batch_size, **options)

    def observe(self, step: Step, _: Any, taken: Int[Tensor, "rows"]) -> dict[str, Float[Tensor, "rows"]]:
        """Return notes on tokens of the start. To the weights, log Z / (1/T − 1) is what log p is in the paper."""
        power = 1 / self.start_temperature
        log_p, log_start = (-cloning_loss(logits, taken) for logits in (step.logits, power * step.logits))
        return {"log_prob": log_p, "log_start": log_start, "soft_log_prob": (power * log_p - log_start) / (power - 1)}

    def forward(self, batch: Episodes) -> Terms:
        actions, previous, weights = batch.actions, batch.previous, batch.note("weight")
        kl_weight = self.config.kl_weight
        with adapter_dropout(self.model):
            logits = self.model.logits(self.model.states(batch), previous)
        if kl_weight:
            start_logits = self.reference.logits(self.scorer_states(batch), previous).div_(self.start_temperature)
            nll, kl = cloning_and_kl(logits, start_logits, actions)  # −log q(action) and KL(q ‖ start)
            terms = {"loss": weights * nll + kl_weight * kl, "kl": kl}
        else:
            nll = cloning_loss(logits, actions)
            terms = {"loss": weights * nll}
        if self.samples_start:  # q / start: its mean is always 1, and it cancels the noise where the weight is 1
            terms["loss"] = terms["loss"] + (-nll - batch.note("log_start")).exp()
        return terms | {"weight": weights}

    def samples(self) -> dict[str, list[Any]]:
        return sample_table(self.policy, self.prompts * N_SAMPLES)

    def training_data(self) -> tuple[Any, ...]:
        return self.prompts, self.corpus
