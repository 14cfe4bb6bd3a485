import copy
import math

import pytest
import torch
from accelerate import Accelerator
from torch.testing import assert_close

from course_lib import WorkbookError, load_policy
from course_lib.classroom.lessons.lesson7_temperature import (
    Samples,
    SharedSamplesLHTS,
    distinct2_stderr,
    lead_at_equal_diversity,
    measure_samples,
)
from course_lib.core.episodes import length_mask
from course_lib.data.corpus import Corpus
from course_lib.methods import lhts
from course_lib.methods.evaluation import distinct2, repetition
from course_lib.methods.lhts import LHTS, LHTSConfig
from course_lib.policies.text_policy import Sampling, TextPolicy
from course_lib.runtime.engine import Engine
from course_lib.runtime.run import Run
from course_lib.runtime.updates import accumulate_gradients

TEXTS = ["A short one.", "Something rather longer, that is cut into several passages.", "x"]


def plain_loss(network, scorer, rows, config):
    """The method as its definition reads: a loop over texts, and in it a loop over tokens."""
    logs = [[net(torch.tensor([row])).logits[0, :-1].log_softmax(1) for net in (network, scorer)] for row in rows]
    log_p = [[float(p[t, token]) for t, token in enumerate(row[1:])] for row, (_, p) in zip(rows, logs, strict=True)]
    horizon, total, clipped = config.horizon or 1000, 0, 0
    for row, own, (q, p) in zip(rows, log_p, logs, strict=True):
        for t, token in enumerate(row[1:]):
            if config.baseline == "per_token":
                columns = [[other[i] for other in log_p if len(other) > i] for i in range(len(own))]
                baseline = sum(sum(column) / len(column) for column in columns[t : t + horizon])
            else:
                suffixes = [sum(other[t : t + horizon]) for other in log_p if len(other) > t]
                baseline = sum(suffixes) / len(suffixes) if config.baseline == "position" else 0
            exponent = (1 / config.temperature - 1) * (sum(own[t : t + horizon]) - baseline)
            clip = math.inf if config.clip is None else config.clip
            total += (
                -math.exp(min(clip, exponent)) * q[t, token] + config.kl_weight * (q[t].exp() * (q[t] - p[t])).sum()
            )
            clipped += exponent > clip
    count = sum(map(len, log_p))
    return total / count, clipped / count


@pytest.mark.parametrize(
    "settings",
    [
        {"horizon": 3, "clip": 0.3, "kl_weight": 0.5},
        {"horizon": None, "clip": None, "kl_weight": 0, "temperature": 1.3},
        {"horizon": 4, "baseline": "per_token"},
        {"horizon": 1, "baseline": "none"},
    ],
)
def test_loss_and_gradient_are_those_of_a_plain_double_loop(any_model, settings, monkeypatch, first_step):
    monkeypatch.setattr("course_lib.core.fast.gradients.ROWS_AT_ONCE", 7)
    config = LHTSConfig(batch_size=6, microbatch_size=4, context=16, temperature=0.8, tuning="full").updated(settings)
    learner = LHTS(any_model, config, corpus=Corpus(TEXTS))
    with torch.no_grad():
        learner.model.embeddings.mul_(1.2)  # so that there is a KL
    plain, accelerator = copy.deepcopy(learner.model.network), Accelerator(cpu=True)
    (batch,), metrics = first_step(learner)
    seen = accumulate_gradients(Engine(learner, accelerator), batch)

    rows = [row[:length] for row, length in zip(batch.tokens.tolist(), batch.lengths, strict=True)]
    loss, clipped = plain_loss(plain, any_model.network, rows, config)
    loss.backward()
    assert len(set(map(len, rows))) > 1
    assert torch.cat(seen["loss"]).mean().item() == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["clipped_share"] == pytest.approx(clipped)
    gradients = [[w.grad for w in network.parameters()] for network in (learner.model.network, plain)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_running_mean_by_hand():
    mean = lhts.RunningMean(3, decay=0.5)
    assert mean(torch.tensor([[2.0, 6], [4, 99]]), length_mask(torch.tensor([2, 1]))).tolist() == [3, 6]
    assert mean(torch.tensor([[9.0, 0, 7]]), length_mask(torch.tensor([3]))).tolist() == [6, 2, 7]


def test_the_mix_samples_every_third_batch_and_skips_no_passage(model):
    Accelerator(cpu=True)
    config, corpus = LHTSConfig(batch_size=2, context=8, sample_every=3), Corpus(TEXTS)
    pure, mixed = (LHTS(model, config.updated({"source": s}), prompts=["Z"], corpus=corpus) for s in ("corpus", "mix"))
    batches = [mixed.texts(step).tokens.tolist() for step in range(1, 6)]
    assert batches[:2] + batches[3:] == [pure.texts(step).tokens.tolist() for step in range(1, 5)]
    assert [row[:1] for row in batches[2]] == model.encode(["Z", "Z"])


@pytest.mark.parametrize("sample_from", ["scorer", "model"])
def test_only_the_moving_models_samples_move(model, sample_from):
    Accelerator(cpu=True)
    learner = LHTS(model, LHTSConfig(batch_size=4, context=8, tuning="full", sample_from=sample_from))
    before = learner.texts(1).responses
    with torch.no_grad():
        learner.model.embeddings.mul_(3)
    assert (learner.texts(1).responses == before) == (sample_from == "scorer")


def test_an_interrupted_run_keeps_its_baselines_and_its_place_in_the_corpus(model, tmp_path):
    config = LHTSConfig(steps=6, batch_size=2, context=8, source="mix", sample_every=3, checkpoint_every=2, log_every=1)
    whole, run = LHTS(model, config, corpus=Corpus(TEXTS)).fit(), Run("test", {}, tmp_path)
    run.monitor = lambda log: 1 / (log[-1]["step"] - 5)
    with pytest.raises(ZeroDivisionError):
        LHTS(model, config, corpus=Corpus(TEXTS)).fit(run)
    resumed = LHTS(model, config, corpus=Corpus(TEXTS)).fit(Run("test", {}, tmp_path, resume=True))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)

    resumed.save(tmp_path / "mine")
    assert load_policy(tmp_path / "mine").generate(["a"], seed=0) == whole.generate(["a"], seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 5])
def test_two_processes_agree_on_the_baselines_and_learn_what_one_does(model, batch_size, tmp_path):
    config = LHTSConfig(steps=4, batch_size=batch_size, microbatch_size=2, context=16, source="mix", sample_every=2)
    runs = (None, Run("test", {}, tmp_path, num_processes=2))
    one, two = (LHTS(model, config, prompts=["a", "bcd"], corpus=Corpus(TEXTS)).fit(run) for run in runs)
    assert_close(two.model.state_dict(), one.model.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "texts", "said"),
    [
        ({"temperature": 0}, None, "temperature cannot be.*greater than 0"),
        ({"temperature": -1}, None, "temperature cannot be.*greater than 0"),
        ({"context": 129}, None, "beyond the model's limit of 128"),
        ({"temperature": 0.001, "clip": None}, None, "weights overflow"),
        ({"source": "mix"}, None, "needs a corpus"),
        ({"source": "samples"}, TEXTS, "would ignore the data"),
        ({}, ["", "  "], "corpus is empty"),
        ({}, [], "no rows"),
    ],
)
def test_what_cannot_work_is_refused(model, settings, texts, said):
    with pytest.raises(WorkbookError, match=said):
        LHTS(model, LHTSConfig(**settings), corpus=None if texts is None else Corpus(texts)).fit()


def test_samples_are_scored_by_the_scorer_and_not_by_their_writer(model):
    writer = copy.deepcopy(model)
    writer.embeddings.mul_(2)
    policy = TextPolicy(writer, Sampling(6))
    tokens = policy.sample(["ab"]).tokens
    wanted = -model.network(tokens, labels=tokens.masked_fill(torch.arange(tokens.shape[1]) < 2, -100)).loss
    assert measure_samples(policy, model, ["ab"]).metrics["loglik"] == pytest.approx(wanted.item(), abs=1e-4)


def test_the_measures_by_hand():
    assert (repetition([1, 2, 1, 2, 1]), repetition([1])) == (0.5, 0)
    texts = ["a b c", "a b d e", "x y", "a b c a b"]
    left_out = torch.tensor([distinct2(texts[:i] + texts[i + 1 :]) for i in range(4)])
    assert distinct2_stderr(texts) == pytest.approx((3 * left_out.var(correction=0)).sqrt().item())

    def point(diversity, loglik, error=0.0):
        return Samples(
            [], None, {"distinct2": diversity, "loglik": loglik, "loglik_stderr": error, "distinct2_stderr": 0}
        )

    curve = [point(0.9, -4), point(0.7, -3), point(0.1, 0)]
    assert lead_at_equal_diversity(point(0.75, -3, 0.1), curve) == pytest.approx((0.25, 0.1))


def test_samples_written_beforehand_are_read_once(model, episodes):
    learner = SharedSamplesLHTS(model, written=episodes, batch_size=2, context=12)
    read = [learner.texts(number).responses for number in (1, 2, 3)]
    assert read[0] + read[1] == episodes.responses[:4]
    assert read[2] == LHTS(model, batch_size=2, context=12).texts(3).responses
