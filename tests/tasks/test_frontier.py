import itertools
import math

import pytest
import torch

from course_lib.tasks.selecting import labelled_pairs
from course_lib.tasks.walks import offline, solver
from course_lib.tasks.walks.frontier import Frontier, Point, chances_of_best
from course_lib.tasks.walks.graph import graph_from_edges, random_graph
from course_lib.tasks.walks.language import TransformerConfig, network_policy, random_walker


@pytest.fixture(scope="module")
def frontier():
    return Frontier(random_graph(3))


def test_one_fork_by_hand():
    # From 1, the goal is one move away or two. From 2 there is no choice.
    frontier = Frontier(graph_from_edges([(1, 0), (1, 2), (2, 0)]))
    assert (frontier.rewards[0], frontier.best) == (-1.25, -1)
    kl = (0.75 * math.log(1.5) + 0.25 * math.log(0.5)) / 2
    assert frontier.best_of(2, chances_of_best) == pytest.approx((kl, -1.125), abs=1e-6)
    assert frontier.gap(Point(kl, -1.25)) == pytest.approx(0.5, abs=1e-3)
    assert frontier.kl_coef_for(0.5) == pytest.approx(1 / math.log(3), abs=0.01)


def test_the_best_of_three_by_listing_every_draw():
    chances, expected = [0.2, 0.5, 0.3], [0, 0, 0]
    for draws in itertools.product(range(3), repeat=3):
        expected[max(draws)] += math.prod(chances[draw] for draw in draws)
    assert chances_of_best(torch.tensor([chances]), 3)[0].tolist() == pytest.approx(expected)


def test_no_policy_lies_above_it(frontier):
    torch.manual_seed(0)
    near = [offline.tilted_walker(frontier.graph, skill).log() for skill in (0.1, 1, 5)]
    for logits, noise in itertools.product(near, (0, 0.1, 2)):
        gap = frontier.gap(frontier.point((logits + noise * torch.randn_like(logits)).softmax(1)))
        assert -1e-3 < gap < (math.inf if noise else 1e-3)
    assert all(frontier.gap(frontier.best_of(n, chances_of_best)) > 0 for n in (2, 16))


def test_the_reference_network_is_the_random_walker(frontier):
    policy = network_policy(random_walker(frontier.graph, TransformerConfig(width=8)), frontier.graph)
    assert frontier.point(policy) == pytest.approx((0, frontier.rewards[0]), abs=1e-4)


def test_sampled_walks_and_tables_come_near_the_exact_answers(frontier):
    graph, walker = frontier.graph, offline.tilted_walker(frontier.graph, 0.3)
    walks = offline.paired_walks(graph, walker, 7600, seed=0)
    assert walks.tokens[0::2, 0].equal(walks.tokens[1::2, 0])
    assert float(walks.returns.mean()) == pytest.approx(solver.mean_return(graph.states, walker), abs=0.1)
    assert solver.kl(graph.states, walker, offline.counted_by_state(graph, walks)) < 0.05
    by_dpo = offline.dpo_table(graph, labelled_pairs(walks, 0), kl_coef=2)
    assert solver.kl(graph.states, by_dpo, offline.tilted_walker(graph, 0.5)) < 0.1
