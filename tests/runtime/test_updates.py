"""`update` gives the gradient of the whole batch's mean, however microbatches and processes divide the batch."""

import copy

import pytest
import torch
from accelerate import Accelerator
from torch.testing import assert_close

from course_lib import Learner
from course_lib.core.episodes import build_episodes
from course_lib.runtime import updates
from course_lib.runtime.engine import Engine
from course_lib.runtime.launch import launch
from course_lib.runtime.updates import accumulate_gradients

CASES = [("token", False), ("episode", False), (7, False), ("episode", True), (0.5, True)]


def plain_gradient(model, episodes, average, is_by_episode):
    network, sums, counts = copy.deepcopy(model.network).requires_grad_(), [], episodes.action_mask.sum(1)
    for tokens, length, mask in zip(episodes.tokens, episodes.lengths, episodes.action_mask, strict=True):
        log_probs = network(tokens[None, :length]).logits[0].log_softmax(1)
        sums.append(sum(-tokens[t + 1] * log_probs[t, tokens[t + 1]] / 9 for t in range(length - 1) if mask[t]))
    sums = torch.stack(sums)
    if average == "token":
        loss = sums.sum() / counts.sum()
    else:
        loss = (sums / (average if average != "episode" else 1 if is_by_episode else counts)).mean()
    return list(torch.autograd.grad(loss, list(network.parameters())))


@pytest.mark.parametrize("n_processes", [1, 2])
def test_every_kind_of_mean(model, episodes, tmp_path, n_processes):
    class Weighted(Learner):
        def forward(self, batch):
            loss = -batch.actions * self.model.log_probs(batch) / 9
            return batch.at_positions(loss).sum(1) if self.is_by_episode else loss

    def gradients(report=None):
        found = []
        for case in CASES:
            for size in (None, 2):
                learner = Weighted(model, tuning="full", microbatch_size=size)
                learner.average, learner.is_by_episode = case
                accumulate_gradients(Engine(learner, Accelerator(cpu=True)), episodes)
                found.append([weight.grad for weight in learner.model.parameters()])
        return found

    expected = [plain_gradient(model, episodes, *case) for case in CASES for _ in range(2)]
    assert_close(gradients() if n_processes == 1 else launch(2, tmp_path, gradients), expected, atol=1e-3, rtol=1e-3)


def test_longer_rows_go_in_smaller_microbatches(model, monkeypatch):
    class Counting(Learner):
        def forward(self, batch):
            sizes.append(len(batch))
            return -self.model.log_probs(batch)

    monkeypatch.setitem(updates.ACTIVATION_BYTES, "cpu", 2**20)
    for length, expected in ((10, [8]), (100, [2, 2, 2, 2])):
        sizes, episodes = [], build_episodes([[5]] * 8, [[7] * (length - 1)] * 8, eos_id=0)
        accumulate_gradients(Engine(Counting(model), Accelerator(cpu=True)), episodes)
        assert sizes == expected


@pytest.mark.parametrize(("average", "loss"), [("episode", 3 / 5), ("token", 12 / 17)])
def test_skipped_episodes_count_as_zeros_in_the_log(average, loss, model, episodes):
    """The episodes have 1, 9, 2, 4 and 1 actions, and the first and fourth are skipped."""

    class Ones(Learner):
        def forward(self, batch):
            ones = 1 + 0 * self.model.log_probs(batch)
            return {"loss": ones, "each_token": ones}

    learner = Ones(model, microbatch_size=1)
    learner.average = average
    batch = episodes.with_notes(has_zero_loss=torch.tensor([True, False, False, True, False]))
    means = updates.Updates(Engine(learner, Accelerator(cpu=True)))(batch)
    assert dict(means) == pytest.approx({"loss": loss, "each_token": 12 / 17})
