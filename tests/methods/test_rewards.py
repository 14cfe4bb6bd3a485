import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch.testing import assert_close

from course_lib import WorkbookError
from course_lib.core.judges import Classifier, SentenceEncoder
from course_lib.core.rewards import score
from course_lib.methods.grpo import GRPO, GRPOConfig, group_advantages
from course_lib.methods.ppo import whiten
from course_lib.runtime.run import Run


@pytest.mark.parametrize("answer", [{0: -10, 1: -20}, {1, 2}, "12", b"12", pd.DataFrame([[1, 2], [3, 4]])], ids=type)
def test_what_is_no_list_of_rewards_is_refused(model, episodes, answer):
    with pytest.raises(WorkbookError, match="must return a list of numbers"):
        score(lambda texts: answer, model, episodes[:2])


@pytest.mark.parametrize("kind", [tuple, iter, np.array, torch.tensor, lambda values: pd.Series(values, [7, 3])])
def test_any_series_of_rewards_is_taken(model, episodes, kind):
    assert score(lambda texts: kind([-10, -20]), model, episodes[:2]).tolist() == [-10, -20]


def test_equal_rewards_have_advantages_of_exactly_0(model, tmp_path):
    values = torch.cat([torch.tensor([0.35]), 100 * torch.randn(200, generator=torch.Generator().manual_seed(0))])
    for size in (3, 7, 8):
        tied = values[:, None].repeat(1, size)
        assert not any(group_advantages(tied, is_scaled).any() for is_scaled in (False, True))
        assert not any(whiten(row).any() for row in tied)

    config, run = GRPOConfig(steps=2, batch_size=8, kl_coef=0, tuning="full"), Run("test", {}, tmp_path)
    policy = GRPO(model, ["a"], lambda texts: [0.35] * len(texts), config).fit(run)
    assert [record["tied_share"] for record in run.log("grpo").read()] == [1, 1]
    assert_close(policy.model.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("pad_id", [0, 5, None])
@pytest.mark.parametrize("family", ["gpt2", "llama", "classifier"])
def test_a_score_does_not_depend_on_the_batch_though_the_tokenizer_pads_left(tiny, tmp_path, family, pad_id):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(tiny / family, pad_token_id=pad_id)
    config.num_labels = 1
    (network := transformers.AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path)
    (tokenizer := transformers.AutoTokenizer.from_pretrained(tiny / family, padding_side="left")).save_pretrained(
        tmp_path
    )
    texts = ["ok", "a much longer text than that"]
    alone = torch.cat([network(torch.tensor([tokenizer(text).input_ids])).logits[0] for text in texts])
    classifier = Classifier(tmp_path, "fp32")
    assert_close(classifier(texts), alone, atol=1e-4, rtol=1e-4)
    assert_close(classifier(["", *texts])[:1], classifier([""]), atol=1e-4, rtol=1e-4)
    if family == "classifier":
        encoder = SentenceEncoder(tmp_path)
        assert_close(encoder(texts)[:1], encoder(texts[:1]), atol=1e-4, rtol=1e-4)
