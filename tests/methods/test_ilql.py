import math

import pytest
import torch
from torch.testing import assert_close

from course_lib import load_policy
from course_lib.methods.ilql import ILQL, ILQLConfig, expectile_loss, lambda_returns, q_targets
from course_lib.policies.steering import Steering, ValueHeads, steer, supported, tilt_of
from course_lib.tasks.small_models import DENSE_ILQL
from course_lib.tasks.walks.graph import graph_from_edges
from course_lib.tasks.walks.language import TransformerConfig, walk_transformer
from course_lib.tasks.walks.offline import learned_values

FROM_SCRATCH = ILQLConfig(lr=3e-3, trunk_lr=None, weight_decay=0, alpha=0.5, cql_scale=0.1, **DENSE_ILQL)


def scrambled(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return module


def test_q_targets_by_hand():
    rewards, v, is_last = torch.tensor([0.0, 1, 2]), torch.tensor([0.2, 0.5, 9]), torch.tensor([False, True, True])
    assert q_targets(rewards, v, is_last, gamma=1).tolist() == [0.5, 1, 2]
    assert q_targets(rewards, v, is_last, gamma=0.5).tolist() == [0.25, 1, 2]


@pytest.mark.parametrize(("gamma", "lam"), [(1, 0), (1, 1), (0.9, 0.6)])
def test_lambda_returns_follow_their_recursion(episodes, gamma, lam):
    rewards, v = torch.randn(2, episodes.n_actions, generator=torch.Generator().manual_seed(0))
    expected = rewards.clone()
    for t in reversed(range(len(v))):
        if not episodes.is_last[t]:
            expected[t] += gamma * ((1 - lam) * v[t + 1] + lam * expected[t + 1])
    assert_close(lambda_returns(q_targets(rewards, v, episodes.is_last, gamma), v, episodes, gamma * lam), expected)


def test_at_lambda_1_q_learns_the_whole_return(model, episodes):
    learner = ILQL(model, episodes, heads="factored", n_q_heads=1, td_lambda=1)
    scrambled(learner.heads.v_head)  # Q is still 0
    expected = episodes.returns.repeat_interleave(episodes.action_mask.sum(1)) ** 2
    assert_close(learner(episodes)["q_loss"], expected, atol=1e-4, rtol=1e-4)


def test_the_expectile_loss_by_hand():
    assert expectile_loss(torch.tensor([3.0, -1]), torch.tensor([1.0, 1]), 0.75).tolist() == [3, 1]


@pytest.mark.parametrize("heads", ["dense", "factored"])
@pytest.mark.parametrize("cql_scale", [0, 0.3])
def test_the_loss_and_its_gradient_match_a_loop_over_actions(model, episodes, heads, cql_scale):
    config = ILQLConfig(heads=heads, cql_scale=cql_scale, awac_scale=0.5, gamma=0.9, tau=0.8, rank=4)
    learner = ILQL(model, episodes, config, td_lambda=0, n_layers_unfrozen=None)
    net, heads, embeddings = learner.model.network, scrambled(learner.heads), learner.model.embeddings

    expected = []
    for tokens, length, mask, rewards in zip(
        episodes.tokens, episodes.lengths, episodes.action_mask, episodes.rewards, strict=True
    ):
        hidden = net.transformer(tokens[None, :length]).last_hidden_state[0]
        v, q, q_bar = heads.value(hidden), heads.q(hidden, embeddings), heads.target_q(hidden, embeddings)
        for t in mask.nonzero()[:, 0]:
            a, v_next = tokens[t + 1], v[t + 1].detach() if t + 2 < length else 0
            u = q_bar[t, a] - v[t]
            loss = abs(0.8 - float(u < 0)) * u**2 - 0.5 * net.lm_head(hidden[t]).log_softmax(0)[a]
            for head in q:
                loss = loss + (head[t, a] - rewards[t] - 0.9 * v_next) ** 2 - cql_scale * head[t].log_softmax(0)[a]
            expected.append(loss)

    got, weights = learner(episodes)["loss"], [weight for weight in learner.parameters() if weight.requires_grad]
    assert_close(got, torch.stack(expected), atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(loss, weights) for loss in (got.sum(), sum(expected))]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_cached_states_give_the_loss_of_fresh_ones(model, episodes):
    losses = []
    for n_layers in (0, 1):
        learner = ILQL(model, episodes, ILQLConfig(n_layers_unfrozen=n_layers, awac_scale=0))
        learner.calibrate()
        learner.start()
        scrambled(learner.heads)
        losses.append(
            learner(learner.frozen_states.episodes[[3, 1]] if learner.is_frozen else learner.episodes[[3, 1]])["loss"]
        )
    assert_close(*losses, atol=0.02, rtol=0.02)


def test_targets_are_the_lower_copy_and_move_by_alpha():
    heads, hidden, embeddings = ValueHeads(5, 4, "dense", 2, 1), torch.ones(1, 4), torch.ones(5, 4)
    for head, value in zip(heads.q_heads, (8, 4), strict=True):
        torch.nn.init.constant_(head.outer.bias, value)
    heads.move_targets(0.25)
    assert heads.target_q(hidden, embeddings).tolist() == [[1] * 5]


@pytest.mark.parametrize(("order", "tokens"), [("steer_first", [2, 1]), ("top_k_first", [0, 1])])
def test_the_two_orders_of_steering(order, tokens):
    logits, advantage = torch.tensor([[3.0, 2, 1]]), torch.tensor([[0.0, 1, 5]])
    choices = steer(logits, lambda some: advantage if some is None else advantage.gather(1, some), 2, 2, order)
    assert choices.tokens.tolist() == [tokens]
    assert choices.scores.tolist() == [[[3, 4, 11][token] for token in tokens]]


@pytest.mark.parametrize(
    ("heads", "n_q_heads"),
    [
        ("dense", 2),
        ("factored", 1),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("dense", 1), ("factored", 2)]),
    ],
)
def test_values_of_a_chain_of_three_moves(heads, n_q_heads):
    graph = graph_from_edges([(3, 2), (2, 1), (1, 0)])
    data = graph.episodes([[3, 2, 1, 0]])
    config = FROM_SCRATCH.updated({"steps": 200, "batch_size": 1, "heads": heads, "n_q_heads": n_q_heads})
    policy = ILQL(walk_transformer(graph, TransformerConfig(width=16)), data, config).fit()
    assert learned_values(policy, data).tolist() == pytest.approx([-3, -2, -1], abs=0.05)


def test_the_best_path_is_stitched_from_two_poor_walks():
    # They cross at 4 with equal moves left. The first then goes the long way, and the second missed a shortcut.
    graph = graph_from_edges([(1, 4), (2, 4), (2, 0), (4, 3), (3, 5), (5, 6), (6, 0), (4, 0)])
    data = graph.episodes([[1, 4, 3, 5, 6, 0], [2, 4, 0]])
    config = FROM_SCRATCH.updated({"steps": 300, "batch_size": 2, "tau": 0.9, "cql_scale": 0, "awac_scale": 0})
    policy = ILQL(walk_transformer(graph, TransformerConfig()), data, config, steering=Steering(9, beta=20)).fit()
    assert policy.generate(["1"] * 10) == [" 4 0"] * 10


def test_the_reported_kl_is_that_of_the_next_token_distributions(any_model, episodes):
    config = ILQLConfig(steps=1, heads="factored", n_layers_unfrozen=0)
    policy = ILQL(any_model, episodes, config, steering=Steering(max_new_tokens=1, top_k=5, beta=3)).fit()
    scrambled(policy.heads)
    steered, plain = policy.next_tokens("ab"), policy.next_tokens("ab", beta=0)
    expected = sum(q * math.log(q / plain[token]) for token, q in steered.items())
    assert expected > 0.01
    assert policy.sample(["ab"]).notes["kl"].sum().item() == pytest.approx(expected, abs=1e-4)
    assert policy.sample(["ab"], order="steer_first", beta=100).notes["kl"].sum() == math.inf


def test_a_saturating_tilt_with_exact_chances_conditions_the_model_on_success():
    prior, chances = torch.tensor([[0.5, 0.3, 0.2]]), torch.tensor([[0.1, 0.5, 1 - 1e-6]])
    tilts = tilt_of(chances.logit() + 3, torch.tensor([7.0]), Steering(tilt="saturating", threshold=3))
    choices = steer(prior.log(), lambda _: tilts, 1, None, "steer_first")
    assert choices.scores.softmax(1)[0].tolist() == pytest.approx([0.05 / 0.4, 0.15 / 0.4, 0.2 / 0.4], abs=1e-5)


def test_a_stored_policy_keeps_its_tilt_which_lets_go_once_success_is_sure(model, episodes, tmp_path):
    steering = Steering(top_k=5, beta=3, tilt="saturating", threshold=-1000)
    trained = ILQL(model, episodes, steps=1, heads="factored", n_layers_unfrozen=0, steering=steering).fit()
    scrambled(trained.heads)
    trained.save(tmp_path / "p")
    policy = load_policy(tmp_path / "p")
    plain, linear = policy.next_tokens("ab", beta=0), policy.next_tokens("ab", tilt="linear")
    assert policy.next_tokens("ab") == pytest.approx(plain) != linear
    assert policy.next_tokens("ab", threshold=1000) == pytest.approx(linear, abs=1e-3)


@pytest.mark.parametrize("top_k", [None, 5])
def test_encoding_the_vocabulary_once_changes_no_sample(model, episodes, top_k, monkeypatch):
    policy = ILQL(model, episodes, steps=1, heads="factored", n_layers_unfrozen=0).fit()
    policy.sample(["ab"], top_k=top_k)  # what it remembers must not outlive the call
    scrambled(policy.heads)
    quick = policy.sample(["ab", "c"] * 4, top_k=top_k, max_new_tokens=6)
    monkeypatch.setenv("WORKBOOK_FAST", "0")
    plain = policy.sample(["ab", "c"] * 4, top_k=top_k, max_new_tokens=6)
    assert quick.responses == plain.responses
    assert_close(quick.notes, plain.notes)


def test_min_p_rules_out_what_the_model_would_hardly_write(model, episodes, tmp_path):
    assert supported(torch.tensor([[0.6, 0.31, 0.09]]).log(), 0.5).exp().tolist() == [pytest.approx([0.6, 0.31, 0])]
    ILQL(model, episodes, steps=3, n_layers_unfrozen=0, steering=Steering(beta=1000, min_p=1)).fit().save(
        tmp_path / "p"
    )
    policy = load_policy(tmp_path / "p")
    assert policy.generate(["a"]) == policy.generate(["a"], beta=0, temperature=0)
    assert not policy.sample(["a"]).notes["kl"].any()
