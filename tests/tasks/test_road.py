import pytest
import torch

from course_lib.tasks import road

STRAIGHT_ON = road.cloned([(road.MIDDLE, 1)], error=0.1)


def test_the_expected_cost_by_hand():
    # It is out after one step with the chance 0.1. After two it is in if it never erred, or erred back.
    assert road.expected_cost(STRAIGHT_ON, 2) == pytest.approx(0.1 + 1 - (0.9**2 + 0.1 * 0.05))
    assert road.expected_cost(road.EXPERT, 50) == 0


def test_the_expected_cost_is_the_mean_of_drives():
    generator = torch.Generator().manual_seed(0)
    drives = torch.tensor([road.drive(STRAIGHT_ON, 21, generator)[0] for _ in range(2000)])
    costs = (drives != road.MIDDLE).sum(1).float()
    assert abs(costs.mean() - road.expected_cost(STRAIGHT_ON, 20)) < 4 * costs.std() / 2000**0.5


def test_only_the_experts_advice_on_a_learners_drive_teaches_the_way_back():
    lanes, actions, advice = road.drive(STRAIGHT_ON, 500, torch.Generator().manual_seed(0))
    assert advice == [2 if lane < road.MIDDLE else 0 if lane > road.MIDDLE else 1 for lane in lanes]
    advised, imitated = (road.cloned(list(zip(lanes, labels, strict=True)), 0.01) for labels in (advice, actions))
    assert road.expected_cost(advised, 64) == pytest.approx(0.01 * 64, rel=0.1)
    assert road.expected_cost(imitated, 64) > 10
