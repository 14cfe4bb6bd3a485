import math

import pytest
import torch
from torch.testing import assert_close

from course_lib import WorkbookError
from course_lib.core.judges import Classifier
from course_lib.methods.evaluation import distinct2
from course_lib.methods.ilql import ILQL, ILQLConfig
from course_lib.policies.steering import Steering
from course_lib.policies.text_policy import TextPolicy
from course_lib.tasks.sentiment import (
    HELD_OUT_OPENERS,
    TRAINING_OPENERS,
    UNLIKE_OPENERS,
    measure_reviews,
    own_samples,
    read_reviews,
    review_episodes,
)


@pytest.fixture
def classifier(tiny):
    return Classifier(tiny / "classifier", "fp32")


def test_distinct2_by_hand():
    assert distinct2(["a b a b", "A B c", "d"]) == 3 / 5


def test_held_out_openers_are_held_out():
    openers = TRAINING_OPENERS + HELD_OUT_OPENERS + UNLIKE_OPENERS
    assert all(isinstance(opener, str) for opener in openers) and len(set(openers)) == len(openers)


def test_the_classifier_reads_its_positive_label_in_any_batch(classifier):
    texts = ["a much longer text than the others", "short", "middling text"]
    alone = [classifier.network(**classifier.tokenizer(text, return_tensors="pt")).logits[0] for text in texts]
    assert_close(classifier.probability(texts), torch.stack(alone).softmax(1)[:, 0])


def test_a_model_that_is_no_classifier_is_refused(tiny):
    with pytest.raises(WorkbookError, match="no weights for"):
        Classifier(tiny / "gpt2")


def test_a_config_that_miscounts_the_labels_is_named(classifier, tmp_path):
    classifier.network.save_pretrained(tmp_path)
    classifier.tokenizer.save_pretrained(tmp_path)
    classifier.network.config.num_labels = 5
    classifier.network.config.save_pretrained(tmp_path)
    with pytest.raises(WorkbookError, match=r"has the shape \[3\], but config.json implies \[5\].*num_labels"):
        Classifier(tmp_path)


@pytest.mark.parametrize("top_k", [None, 4])
def test_the_kl_is_from_the_whole_softmax(model, episodes, classifier, top_k):
    policy = ILQL(model, episodes, ILQLConfig(steps=5, lr=0.01), steering=Steering(1, top_k=top_k, beta=5)).fit()
    metrics, _ = measure_reviews(policy, model, classifier, ["a", "a"])
    p = model.network(torch.tensor(model.encode_prompts(["a"]))).logits[0, -1].softmax(0)
    kl = sum(q * math.log(q / p[token]) for token, q in policy.next_tokens("a").items())
    assert metrics["kl"] == pytest.approx(kl, abs=1e-4)
    loss = -p[policy.sample(["a", "a"]).actions].log().mean()
    assert metrics["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-3)


def test_samples_are_cached_by_what_they_depend_on(model, monkeypatch):
    first = own_samples(model, ["a", "b"], Steering(seed=1)).responses
    assert own_samples(model, ["a", "b"], Steering(seed=2)).responses != first
    monkeypatch.setattr(TextPolicy, "sample", lambda *_, **__: pytest.fail("sampled again"))
    assert own_samples(model, ["a", "b"], Steering(seed=1, beta=7)).responses == first


def test_every_row_of_a_table_is_accounted_for(model):
    texts = [f"review {n} is fine" for n in range(10)] + ["", None, "too short"]
    reviews = read_reviews({"text": texts}, "text", n_training=6, n_held_out=2, seed=0)
    assert list(reviews.report.values()) == [13, 2, 1, 2, 2, 6]
    assert review_episodes(model, reviews, max_new_tokens=6).ended.all()
    assert not review_episodes(model, reviews, max_new_tokens=5).ended.any()


def test_real_reviews_share_no_opener_with_the_held_out_ones(real_data):
    reviews = read_reviews(real_data / "reviews.jsonl.gz", "text", n_training=4096, n_held_out=512, seed=0)
    assert (len(reviews.openers), len(reviews.held_out_openers)) == (4096, 512)
    assert not set(reviews.openers) & set(reviews.held_out_openers)
