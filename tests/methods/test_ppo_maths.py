import math

import pytest
import torch
from torch.testing import assert_close

from course_lib.methods import ppo


def test_returns_stop_at_the_mask():
    rewards, mask = torch.tensor([[1.5, 1, 2, 2]]), torch.tensor([[1, 1, 0, 0]]).bool()
    values = torch.tensor([[0.25, -3, 7, 7]])
    assert ((ppo.gae(rewards, values, mask, 1, 1) + values) * mask).tolist() == [[2.5, 1, 0, 0]]


@pytest.mark.parametrize("seed", range(10))
def test_gae_is_a_discounted_sum_of_surprises_over_the_actions_alone(seed):
    torch.manual_seed(seed)
    rewards, values, mask = torch.randn(3, 7), torch.randn(3, 7), torch.rand(3, 7) < 0.6
    advantages = ppo.gae(rewards, values, mask, 0.9, 0.7)
    assert not advantages[~mask].any()
    for row in range(3):
        r, v = rewards[row, mask[row]].tolist(), [*values[row, mask[row]].tolist(), 0]
        surprises = [r[t] + 0.9 * v[t + 1] - v[t] for t in range(len(r))]
        expected = [sum(0.63**k * later for k, later in enumerate(surprises[t:])) for t in range(len(r))]
        assert advantages[row, mask[row]].tolist() == pytest.approx(expected, abs=1e-5)


def test_kl_rewards_by_hand():
    log_probs, reference = torch.tensor([[9.0, -1, -3, 9]]), torch.tensor([[0.0, -2, -1, 0]])
    mask = torch.tensor([[0, 1, 1, 0]]).bool()
    assert ppo.kl_rewards(torch.tensor([5.0]), log_probs, reference, mask, 0.5).tolist() == [[0, -0.5, 6, 0]]


def test_whitening():
    assert ppo.whiten(torch.tensor([3.0])).tolist() == [0]
    assert_close(ppo.whiten(torch.tensor([1.0, 5])), torch.tensor([-1.0, 1]))


def test_the_policy_loss_is_flat_only_beyond_the_clip_in_the_right_direction():
    log_ratio = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss = ppo.policy_loss(log_ratio, torch.zeros(5), torch.tensor([1.0, -1, 1, -1, 2]), clip=0.2)
    assert loss.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8, -2.2])
    assert torch.autograd.grad(loss.sum(), log_ratio)[0].tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])


def test_the_value_loss_by_hand():
    loss = ppo.value_loss(torch.tensor([0.1, 0.9, -1]), torch.zeros(3), torch.ones(3), clip=0.2)
    assert loss.tolist() == pytest.approx([0.81 / 2, 0.64 / 2, 4 / 2])


def test_both_kl_estimators_are_unbiased():
    policy, reference = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    log_ratio, every = (policy / reference).log(), torch.ones(3, 1).bool()
    penalty = -ppo.kl_rewards(torch.zeros(3), policy.log()[:, None], reference.log()[:, None], every, 1.0)[:, 0]
    assert float(policy @ penalty) == pytest.approx(0.373, abs=1e-3)
    assert float(policy @ ppo.kl_estimate(log_ratio)) == pytest.approx(0.373, abs=1e-3)
    assert ppo.kl_estimate(log_ratio).min() >= 0


@pytest.mark.parametrize(("kl", "error"), [(60, 0.2), (6.6, 0.1), (6, 0), (0, -0.2)])
def test_the_controller_by_hand(kl, error):
    assert ppo.adapted_kl_coef(0.2, kl, goal=6, rate=0.5) == pytest.approx(0.2 * math.exp(error / 2))
