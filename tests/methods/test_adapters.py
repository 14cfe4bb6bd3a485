"""Adapters and reward models, with plain `peft` as the truth."""

import math

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from course_lib import WorkbookError
from course_lib.core.episodes import Pairs, build_episodes
from course_lib.core.judges import Classifier
from course_lib.core.pretrained import load_language_model
from course_lib.core.rewards import score
from course_lib.methods.ppo import PPO, PPOConfig
from course_lib.methods.reward_model import BradleyTerry, RewardConfig, bradley_terry_loss, pair_accuracy
from course_lib.policies.adapters import Lora, adapter_dropout, adapter_weights, add_adapter, merged
from course_lib.policies.reward_function import RewardModel, last_positions
from course_lib.policies.text_policy import TextPolicy

TOKENS = torch.tensor([[5, 6, 7, 8]])


def adapted(base, **settings):
    torch.manual_seed(0)
    model = add_adapter(base, Lora(**settings))
    for weight in adapter_weights(model).values():
        torch.nn.init.normal_(weight, std=0.1)
    return model


def comparisons(count, seed):
    """The response with token 7 somewhere in it is preferred."""
    torch.manual_seed(seed)
    prompts = [torch.randint(10, 14, (1 + index % 3,)).tolist() for index in range(count)]
    sides = [[[token, 9, 0][: 2 + index % 2] for index in range(count)] for token in (7, 8)]
    return Pairs(*(build_episodes(prompts, side, 0) for side in sides))


@pytest.fixture
def reward(model):
    return BradleyTerry(
        model, comparisons(32, 0), RewardConfig(steps=30, batch_size=8, lr=0.01, microbatch_size=3)
    ).fit()


def test_plain_peft_loads_a_policy_and_its_adapters_off_is_our_reference(any_model, tmp_path):
    policy = TextPolicy(adapted(any_model, rank=2, alpha=6))
    policy.save(tmp_path / "policy")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "policy" / "adapter")
    assert_close(theirs(TOKENS).logits, policy.model.network(TOKENS).logits, atol=1e-4, rtol=1e-4)
    with theirs.disable_adapter():
        assert_close(theirs(TOKENS).logits, any_model.network(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(theirs(TOKENS).logits, any_model.network(TOKENS).logits, atol=0.01)


def test_an_adapter_shares_the_base_and_covers_the_layers_asked_for(any_model):
    attention, every = (add_adapter(any_model, Lora(layers=layers)) for layers in ("attention", "all"))
    assert set(adapter_weights(attention)) == {name for name in adapter_weights(every) if ".mlp." not in name}
    assert len(adapter_weights(every)) > len(adapter_weights(attention)) > 0
    assert {w for w in every.parameters() if not w.requires_grad} == set(any_model.parameters())


def test_merging_keeps_the_function_and_leaves_the_base(any_model, episodes):
    before, model = any_model.log_probs(episodes), adapted(any_model)
    plain = merged(model)
    assert plain.state_dict().keys() == any_model.state_dict().keys()
    assert_close(plain.log_probs(episodes), model.log_probs(episodes), atol=1e-3, rtol=1e-3)
    assert_close(any_model.log_probs(episodes), before)


def test_adapter_dropout_is_on_only_when_asked(model, episodes):
    model = adapted(model, dropout=0.5)
    with adapter_dropout(model):
        assert not torch.equal(model.log_probs(episodes), model.log_probs(episodes))
    assert torch.equal(model.log_probs(episodes), model.log_probs(episodes))


def test_the_reward_is_read_at_the_last_real_token():
    assert last_positions(torch.tensor([[0, 1, 1], [1, 1, 0]]).bool()).tolist() == [2, 1]


def test_bradley_terry_by_hand():
    assert bradley_terry_loss(torch.tensor(math.log(3) + 5), torch.tensor(5.0)).item() == pytest.approx(-math.log(0.75))


def test_a_reward_model_learns_a_preference(model, reward):
    assert pair_accuracy(reward, model, comparisons(40, 1)) > 0.95


def test_plain_peft_loads_a_reward_adapter_and_we_load_pefts(tiny, model, reward, episodes, tmp_path):
    reward.save(tmp_path / "ours", str(tiny / "gpt2"))
    assert_close(
        RewardModel.load(tmp_path / "ours", model).score(episodes), reward.score(episodes), atol=1e-4, rtol=1e-4
    )

    bare = transformers.AutoModelForSequenceClassification.from_pretrained(tiny / "gpt2", num_labels=1)
    theirs = peft.PeftModel.from_pretrained(bare, tmp_path / "ours")
    scores = torch.tensor(
        [theirs(row[None, :n]).logits.item() for row, n in zip(episodes.tokens, episodes.lengths, strict=True)]
    )
    assert (scores - reward.score(episodes)).std() < 1e-4 < scores.std()  # equal but for the bias
    theirs.save_pretrained(tmp_path / "theirs")
    assert_close(RewardModel.load(tmp_path / "theirs", model).score(episodes), scores, atol=1e-4, rtol=1e-4)


def test_a_reward_adapter_for_another_base_is_refused(tiny, model, reward, tmp_path):
    reward.save(tmp_path / "reward", "its/base")
    with pytest.raises(WorkbookError, match="another base, 'its/base'"):
        RewardModel.load(tmp_path / "reward", merged(adapted(model)))
    with pytest.raises(WorkbookError, match="another base"):
        RewardModel.load(tmp_path / "reward", load_language_model(tiny / "llama"))


def test_the_value_adapter_starts_as_the_reward_model(model, reward):
    values = PPO(model, ["a"], reward, value="adapter").critic(build_episodes([[5, 7, 9]], [[0]], 0), None)
    assert_close(values.detach(), reward.score(build_episodes([[5]], [[7, 9]], 0)))


def test_scoring_and_training_leave_the_reward_and_every_flag_alone(model, reward, episodes):
    weights = {name: weight.clone() for name, weight in reward.state_dict().items()}
    config = PPOConfig(steps=2, batch_size=4, lr=0.01, value="adapter", response_length=(3, 3))
    PPO(model, ["a"], reward, config).fit()
    assert_close(reward.state_dict(), weights, atol=0, rtol=0)

    learner = PPO(model, ["a"], reward, config)
    flags, outputs = [weight.requires_grad for weight in learner.parameters()], learner.model.log_probs(episodes)
    with pytest.raises(IndexError):
        score(reward, learner.model, build_episodes([[9999]], [[1]], 0))
    assert [weight.requires_grad for weight in learner.parameters()] == flags
    assert_close(learner.model.log_probs(episodes), outputs)


def test_a_classifier_with_another_tokenizer_is_given_text(tiny):
    base, classifier = load_language_model("EleutherAI/pythia-14m"), Classifier(tiny / "classifier", "fp32")
    episodes = build_episodes(base.encode(["The film"]), base.encode([" was fine"]), base.eos_id)
    assert_close(score(classifier, base, episodes), classifier.log_odds(["The film was fine"]))
