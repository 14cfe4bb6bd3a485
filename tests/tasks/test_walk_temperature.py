import pytest
import torch
from accelerate import Accelerator
from torch.testing import assert_close

from course_lib.core.episodes import build_episodes, unpadded
from course_lib.methods.evaluation import with_objective
from course_lib.methods.lhts import LHTS, LHTSConfig
from course_lib.tasks.walks import solver
from course_lib.tasks.walks.frontier import start_prompts
from course_lib.tasks.walks.graph import random_graph
from course_lib.tasks.walks.language import TransformerConfig, network_policy, walk_transformer
from course_lib.tasks.walks.tempering import AllWalks, per_token_temperature, uneven_chances

EXACT = LHTSConfig(temperature=0.5, horizon=None, clip=None, kl_weight=0, tuning="full")


@pytest.fixture(params=range(3))
def walks(request):
    graph = random_graph(request.param, max_moves=6)
    return AllWalks(graph, uneven_chances(graph, request.param)[graph.histories.node])


def test_the_list_of_walks_is_whole_and_the_target_is_their_normalised_power(walks):
    p = walks.probabilities(walks.scorer)
    assert_close(torch.bincount(walks.starts, p)[1:], torch.ones(19))
    target = solver.tempered_policy(walks.graph.histories, walks.scorer, 0.5)
    assert_close(walks.probabilities(target), p**2 / torch.bincount(walks.starts, p**2)[walks.starts])


def test_what_each_setting_converges_to(walks):
    def bias(**settings):
        return walks.kl_from_target(walks.limit(EXACT.updated(settings))[0], 0.5)

    assert (bias(), bias(baseline="none")) == pytest.approx((0, 0), abs=1e-5)
    assert min(bias(baseline="per_token"), bias(clip=0), bias(horizon=2)) > 1e-3
    assert_close(walks.limit(EXACT.updated({"horizon": 1}))[0], per_token_temperature(walks.scorer, 0.5))


def test_sampled_walks_follow_their_chances(walks):
    chances = uneven_chances(walks.graph, 0)
    counted = solver.counted_policy(walks.graph, walks.graph.random_walks(4000, 0, chances))
    assert (counted - chances[walks.graph.states.node]).abs().max() < 0.1


def short_walks(max_moves):
    """Return an untrained network, and all of its walks."""
    graph = random_graph(0, max_moves=max_moves)
    scorer = walk_transformer(graph, TransformerConfig()).requires_grad_(False)
    return scorer, AllWalks(graph, network_policy(scorer, graph))


def as_episodes(walks):
    _, actions, mask = walks.moves
    moves = [row[real].tolist() for row, real in zip(actions, mask, strict=True)]
    return build_episodes(walks.starts[:, None].tolist(), moves, eos_id=0)


@pytest.mark.parametrize(("horizon", "temperature"), [(None, 0.6), (None, 2), (2, 0.6), (1, 0.6)])
def test_the_start_from_per_token_temperature_has_the_exact_optimum(horizon, temperature, first_step):
    Accelerator(cpu=True)
    scorer, walks = short_walks(3)
    config = EXACT.updated({"context": 4, "batch_size": 9000, "horizon": horizon, "temperature": temperature})
    (batch,), _ = first_step(LHTS(scorer, config, prompts=start_prompts(walks.graph)))

    # Every walk has been drawn. Give it the learner's weights, and its exact chance in place of its count.
    weight_of = dict(zip(map(tuple, unpadded(batch)), batch.notes["weight"], strict=True))
    weights = torch.stack([weight_of[tuple(walk)] for walk in unpadded(as_episodes(walks))])
    chances = walks.probabilities(per_token_temperature(walks.scorer, temperature))[:, None]
    histories, actions, mask = walks.moves
    counts = torch.zeros_like(walks.scorer)
    counts.index_put_((histories[mask], actions[mask]), (chances * weights)[mask], accumulate=True)

    target = solver.tempered_policy(walks.graph.histories, walks.scorer, temperature)
    assert_close(counts / counts.sum(1, keepdim=True), walks.limit(config)[0] if horizon else target, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_the_scorer", [True, False])
def test_the_objective_is_log_z_less_the_exact_kl(is_the_scorer):
    scorer, walks = short_walks(4)
    graph = walks.graph
    model = scorer if is_the_scorer else walk_transformer(graph, TransformerConfig(), seed=1)
    q = per_token_temperature(network_policy(model, graph), 0.7)
    notes = with_objective(as_episodes(walks), model, scorer, 0.5, sampled_at=0.7).notes
    assert_close([notes["log_p"], notes["log_q"]], [walks.log_probs(walks.scorer), walks.log_probs(q)])

    log_z = torch.bincount(walks.starts, walks.probabilities(walks.scorer) ** 2)[1:].log().mean()
    kl = solver.kl(graph.histories, q, solver.tempered_policy(graph.histories, walks.scorer, 0.5))
    assert kl > 0.05
    assert_close(walks.probabilities(q) @ notes["objective"].sum(1) / 19, log_z - kl, atol=1e-4, rtol=0)


@pytest.mark.parametrize("start", ["per_token", "base"])
def test_training_reaches_the_target_that_per_token_temperature_misses(start):
    scorer, walks = short_walks(5)
    config = EXACT.updated({"context": 6, "steps": 100, "batch_size": 128, "lr": 3e-3, "start": start})
    learned = network_policy(LHTS(scorer, config, prompts=start_prompts(walks.graph)).fit().model, walks.graph)
    assert walks.kl_from_target(learned, 0.5) < walks.kl_from_target(per_token_temperature(walks.scorer, 0.5), 0.5) / 5
