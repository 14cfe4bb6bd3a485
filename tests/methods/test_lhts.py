import copy
import json
import math

import pytest
import torch
from accelerate import Accelerator
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from course_lib import WorkbookError, load_policy, train_bc, train_lhts
from course_lib.core.episodes import length_mask
from course_lib.data.corpus import Corpus
from course_lib.methods import lhts
from course_lib.methods.evaluation import repetition
from course_lib.methods.lhts import LHTS, LHTSConfig
from course_lib.policies.text_policy import TextPolicy
from course_lib.runtime.engine import Engine
from course_lib.runtime.run import Run
from course_lib.runtime.updates import accumulate_gradients

TEXTS = ["A short one.", "Something rather longer, that is cut into several passages.", "x"]


def plain_loss(network, scorer, rows, config, is_sampled):
    """The method as its definition reads: a loop over texts, and in it a loop over tokens."""
    logs = [[net(torch.tensor([row])).logits[0, :-1].log_softmax(1) for net in (network, scorer)] for row in rows]
    power = 1 / config.temperature
    skipped = int(is_sampled and config.start == "per_token")  # the token's own state
    ratios = [
        [
            float((power * p[t]).logsumexp(0) if skipped else (power - 1) * p[t, token])
            for t, token in enumerate(row[1:])
        ]
        for row, (_, p) in zip(rows, logs, strict=True)
    ]
    horizon, total, clipped = config.horizon or 1000, 0, 0
    for row, own, (q, p) in zip(rows, ratios, logs, strict=True):
        start = (power * p).log_softmax(1) if config.start == "per_token" else p
        for t, token in enumerate(row[1:]):
            window = slice(t + skipped, t + horizon)
            if config.baseline == "per_token":
                columns = [[other[i] for other in ratios if len(other) > i] for i in range(len(own))]
                baseline = sum(sum(column) / len(column) for column in columns[window])
            else:
                suffixes = [sum(other[window]) for other in ratios if len(other) > t]
                baseline = sum(suffixes) / len(suffixes) if config.baseline == "position" else 0
            exponent = sum(own[window]) - baseline
            clip = math.inf if config.clip is None else config.clip
            total += -math.exp(min(clip, exponent)) * q[t, token]
            total += config.kl_weight * (q[t].exp() * (q[t] - start[t])).sum()
            total += skipped * (q[t, token] - start[t, token]).exp()
            clipped += exponent > clip
    count = sum(map(len, ratios))
    return total / count, clipped / count


@pytest.mark.parametrize(("start", "is_sampled"), [("per_token", True), ("per_token", False), ("base", False)])
@pytest.mark.parametrize(
    "settings",
    [
        {"horizon": 3, "clip": 0.3, "kl_weight": 0.5},
        {"horizon": None, "clip": None, "kl_weight": 0, "temperature": 1.3},
        {"horizon": 4, "baseline": "per_token"},
        {"horizon": 1, "baseline": "none"},
    ],
)
def test_loss_and_gradient_are_a_plain_double_loops(any_model, settings, start, is_sampled, first_step):
    config = LHTSConfig(batch_size=6, microbatch_size=4, context=16, temperature=0.8, tuning="full").updated(settings)
    any_model.network.generation_config.eos_token_id = list(range(25))  # so that samples differ in length
    learner = LHTS(any_model, config, start=start, corpus=None if is_sampled else Corpus(TEXTS))
    with torch.no_grad():
        learner.model.embeddings.mul_(1.2)  # so that there is a KL
    plain, accelerator = copy.deepcopy(learner.model.network), Accelerator(cpu=True)
    (batch,), metrics = first_step(learner)
    seen = accumulate_gradients(Engine(learner, accelerator), batch)

    rows = [row[:length] for row, length in zip(batch.tokens.tolist(), batch.lengths, strict=True)]
    loss, clipped = plain_loss(plain, any_model.network, rows, learner.config, is_sampled)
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
        ({"temperature": 0.001, "clip": None, "start": "base"}, None, "weights overflow"),
        ({"source": "mix"}, None, "needs a corpus"),
        ({"source": "samples"}, TEXTS, "would ignore the data"),
        ({}, ["", "  "], "corpus is empty"),
        ({}, [], "no rows"),
    ],
)
def test_what_cannot_work_is_refused(model, settings, texts, said):
    with pytest.raises(WorkbookError, match=said):
        LHTS(model, LHTSConfig(**settings), corpus=None if texts is None else Corpus(texts)).fit()


@pytest.mark.parametrize("source", [{"corpus": TEXTS}, {"corpus": TEXTS, "source": "mix"}, {"sample_from": "model"}])
def test_text_that_the_start_did_not_write_gets_the_papers_weights(model, source, first_step):
    Accelerator(cpu=True)
    source = source | ({"corpus": Corpus(TEXTS)} if "corpus" in source else {})
    ours, papers = (LHTS(model, batch_size=4, context=8, start=start, **source) for start in ("per_token", "base"))
    if "corpus" in source:
        assert ours.texts(5).responses == papers.texts(5).responses  # in the mix, it is sampled
    papers.texts = ours.texts
    assert_close(*(first_step(learner)[0][0].note("weight") for learner in (ours, papers)))


@pytest.mark.parametrize("settings", [{}, {"tuning": "full"}, {"frozen_weights": "bf16"}])
def test_the_policy_is_the_tempered_one_wherever_it_goes(tiny, model, episodes, settings, tmp_path):
    untrained = {"temperature": 0.5, "steps": 1, "batch_size": 2, "context": 4, "lr": 1e-12}
    policy = train_lhts(tiny / "gpt2", output_dir=tmp_path / "run", precision="fp32", **untrained | settings)
    policy.export(tmp_path / "exported")
    chained = train_bc(policy, TEXTS, output_dir=tmp_path / "next", steps=1, lr=1e-12, tuning="lora")

    def log_probs(network, temperature=1):
        logits = episodes.at_actions(network(episodes.tokens[:, :-1]).logits) / temperature
        return logits.log_softmax(1).gather(1, episodes.actions[:, None])[:, 0]

    wanted = log_probs(model.network, 0.5)
    rounding = (wanted - model.log_probs(episodes)).abs().max() * (0.1 if "frozen_weights" in settings else 1e-3)
    found = [one.model.log_probs(episodes) for one in (policy, load_policy(tmp_path / "run"), chained)]
    found.append(log_probs(AutoModelForCausalLM.from_pretrained(tmp_path / "exported")))
    assert_close(found, [wanted] * 4, atol=float(rounding), rtol=0)
    if "frozen_weights" not in settings:
        myopic = TextPolicy(model, policy.sampling).generate(["a"] * 8, temperature=0.5, seed=0)
        assert policy.generate(["a"] * 8, seed=0) == myopic


def test_before_and_after_an_untrained_policy_ties_with_per_token_temperature(tiny, tmp_path):
    untrained = {"temperature": 0.3, "steps": 1, "batch_size": 2, "context": 8, "lr": 1e-12, "precision": "fp32"}
    train_lhts(tiny / "gpt2", eval_data=list("abcdefgh"), output_dir=tmp_path, **untrained)
    metrics = json.loads((tmp_path / "results.json").read_text())["metrics"]
    assert metrics["eval_objective_from_per_token_change"] == pytest.approx(0, abs=1e-3)
    assert metrics["eval_objective_change"] > 4 * metrics["eval_objective_change_stderr"]


def test_repetition_by_hand():
    assert (repetition([1, 2, 1, 2, 1]), repetition([1])) == (0.5, 0)


def test_a_stage_stored_without_its_start_is_not_resumed_on_another(model, tmp_path):
    LHTS(model, steps=1, batch_size=2, context=4, start="base").fit(Run("test", {}, tmp_path))
    record = json.loads((tmp_path / "run.json").read_text())
    del record["stages"]["lhts"]["start"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(WorkbookError, match="start was None, now 'per_token'"):
        LHTS(model, steps=1, batch_size=2, context=4).fit(Run("test", {}, tmp_path, resume=True))
