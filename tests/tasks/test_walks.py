"""The solver is the truth for other tests, so here it is checked against listing every walk."""

import math
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from course_lib.core.episodes import returns_to_go
from course_lib.methods.ilql import ILQL, ILQLConfig
from course_lib.policies.steering import Steering
from course_lib.tasks.small_models import DENSE_ILQL
from course_lib.tasks.walks import solver
from course_lib.tasks.walks.frontier import estimated_gradient, exact_gradient
from course_lib.tasks.walks.graph import graph_from_edges, random_graph
from course_lib.tasks.walks.language import TransformerConfig, network_policy, walk_transformer
from course_lib.tasks.walks.offline import learned_values, read_out, tabular_iql


@pytest.fixture(params=range(3))
def graph(request):
    return random_graph(request.param, n_nodes=7, edge_probability=0.3, max_moves=4)


def every_walk(graph, walk):
    if walk[-1] == 0 or len(walk) > graph.max_moves:
        return [walk]
    return [whole for to in graph.edges[walk[-1]].nonzero()[:, 0].tolist() for whole in every_walk(graph, [*walk, to])]


def chances(graph, policy, walks):
    moves = [[(graph.state_of(a, graph.max_moves - t), b) for t, (a, b) in enumerate(pairwise(w))] for w in walks]
    return torch.tensor([math.prod(policy[move].item() for move in walk) for walk in moves])


def test_the_solver_agrees_with_listing_every_walk(graph):
    states = graph.states
    policy = torch.randn(states.legal.shape, generator=torch.manual_seed(0)).masked_fill(~states.legal, -99).softmax(1)
    policy *= states.legal
    regularised, objective = solver.regularised_optimum(states, policy, kl_coef=0.7)
    tempered, kls = solver.tempered_policy(states, policy, temperature=0.5), []
    for start in range(1, graph.n_nodes):
        walks, row = every_walk(graph, [start]), states.starts[start - 1]
        returns = torch.tensor([1.0 - len(walk) - (walk[-1] != 0) for walk in walks])
        p = chances(graph, policy, walks)
        tilted = p * (returns / 0.7).exp()
        assert_close(graph.episodes(walks).returns, returns)
        assert_close(solver.policy_values(states, policy).v[row], p @ returns)
        assert_close(solver.optimal_values(states).v[row], returns.max())
        assert_close(chances(graph, regularised, walks), tilted / tilted.sum())
        assert_close(objective.v[row], 0.7 * tilted.sum().log())
        assert_close(chances(graph, tempered, walks), p**2 / (p**2).sum())
        kls.append(float(tilted / tilted.sum() @ (tilted / tilted.sum() / p).log()))
    assert solver.kl(states, regularised, policy) == pytest.approx(sum(kls) / len(kls), abs=1e-5)


def test_optimality_by_hand():
    # From 1: half arrive at a cost of 1 and half are lost at 10. From 2 all are lost. So (10 − 7.75) / (10 − 5.5).
    graph = graph_from_edges([(1, 0), (1, 2), (2, 2)])
    assert solver.optimality(graph.states, solver.uniform_policy(graph.states)) == pytest.approx(0.5)


def test_a_greedy_policy_keeps_to_the_edges_where_no_move_has_a_value(graph):
    unknown = torch.full(graph.states.legal.shape, -torch.inf)
    assert_close(solver.greedy_policy(graph.states, unknown), solver.uniform_policy(graph.states))


def test_a_poor_walkers_chances_and_a_shortest_walk_by_hand():
    graph = graph_from_edges([(1, 0), (1, 2), (2, 1), (2, 3), (3, 2)])
    assert graph.move_chances(wrong_odds=4)[1].tolist() == pytest.approx([0.2, 0, 0.8, 0])
    assert graph.shortest_walk(3) == [3, 2, 1, 0]


def test_expectiles_run_from_the_average_to_the_best(graph):
    states, uniform = graph.states, solver.uniform_policy(graph.states)
    assert solver.expectile(torch.tensor([0.0, 10]), torch.ones(2), 0.9).item() == pytest.approx(9)
    assert_close(solver.expectile_values(states, uniform, 0.5).v, solver.policy_values(states, uniform).v)
    assert_close(solver.expectile_values(states, uniform, 0.9999).v, solver.optimal_values(states).v, atol=0.01, rtol=0)


def test_tabular_learning_reaches_the_fixed_point(graph):
    data = graph.random_walks(10_000)
    exact = solver.expectile_values(graph.states, solver.uniform_policy(graph.states), 0.8)
    assert (tabular_iql(graph, data, 0.8)[-1].v - exact.v)[graph.states_in(data)].abs().mean() < 0.03


def test_a_networks_exact_return_is_that_of_its_own_probabilities(graph):
    model = walk_transformer(graph, TransformerConfig(n_layers=2))
    torch.nn.init.normal_(model.embeddings)
    data = graph.episodes([walk for start in range(1, graph.n_nodes) for walk in every_walk(graph, [start])])
    p = data.at_positions(model.log_probs(data)).sum(1).exp().detach() / (graph.n_nodes - 1)
    exact = solver.mean_return(graph.histories, network_policy(model, graph))
    assert exact == pytest.approx(float(p @ data.returns), abs=1e-4)


def test_ilql_learns_the_exact_values_and_samples_the_policy_that_is_graded():
    graph = random_graph(0, n_nodes=8, edge_probability=0.25, max_moves=5)
    data = graph.random_walks(1000)
    settings = DENSE_ILQL | {"trunk_lr": None, "weight_decay": 0, "tau": 0.7}
    config = ILQLConfig(steps=400, batch_size=64, lr=3e-3, alpha=0.5, cql_scale=0.01, **settings)
    policy = ILQL(
        walk_transformer(graph, TransformerConfig(width=32)), data, config, steering=Steering(5, beta=20)
    ).fit()
    exact = solver.expectile_values(graph.states, solver.uniform_policy(graph.states), config.tau)
    assert (learned_values(policy, data) - exact.v[graph.states_in(data)]).abs().mean() < 0.2
    readout = read_out(policy, graph)
    assert solver.optimality(graph.histories, readout.policy(policy.sampling)) > 0.97

    changes = {"beta": 0.5, "temperature": 0.8, "top_k": 2}
    sampled = policy.sample([str(node) for node in range(1, 8)] * 600, **changes)
    mean_return = graph.episodes(
        [row[:n].tolist() for row, n in zip(sampled.tokens, sampled.lengths, strict=True)]
    ).returns.mean()
    graded = solver.mean_return(graph.histories, readout.policy(policy.sampling.updated(changes)))
    assert mean_return.item() == pytest.approx(graded, abs=0.06)


def test_reinforce_averages_to_the_exact_gradient_which_is_the_slope_of_the_return(graph):
    walker, walks = solver.uniform_policy(graph.states), graph.random_walks(20_000)
    exact = exact_gradient(graph, walker)
    estimate = estimated_gradient(graph, walker, walks, returns_to_go(walks.rewards))
    assert (estimate - exact).norm() < 0.25 * exact.norm()
    up, down = (solver.mean_return(graph.states, (walker.log() + step * exact).softmax(1)) for step in (0.5, -0.5))
    assert up - down == pytest.approx(float(exact.square().sum()), rel=0.01)
