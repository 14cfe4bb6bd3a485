import pytest
import torch
from torch.testing import assert_close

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
    assert len(walks.graph.returns_of(walks.sentences(torch.arange(len(p))))) == len(p)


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


def test_training_reaches_the_target_that_per_token_temperature_misses():
    graph = random_graph(0, max_moves=5)
    scorer = walk_transformer(graph, TransformerConfig())
    walks = AllWalks(graph, network_policy(scorer, graph))
    config = EXACT.updated({"context": 6, "steps": 100, "batch_size": 128, "lr": 3e-3})
    learned = network_policy(LHTS(scorer, config, prompts=start_prompts(graph)).fit().model, graph)
    assert walks.kl_from_target(learned, 0.5) < walks.kl_from_target(per_token_temperature(walks.scorer, 0.5), 0.5) / 5
