from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch.testing import assert_close

from course_lib import WorkbookError
from course_lib.core.chat import prompt_tokens
from course_lib.core.episodes import build_episodes
from course_lib.core.judges import Classifier, SentenceEncoder
from course_lib.core.messages import Row
from course_lib.core.reward_calls import check_arguments
from course_lib.core.rewards import score, with_dense_rewards
from course_lib.methods.grpo import GRPO, GRPOConfig, group_advantages
from course_lib.methods.ppo import PPO, whiten
from course_lib.runtime.run import Run

COLUMNS = {"answer": 4, "text": "a cell", "label": 1}
ASK = [{"role": "user", "content": "Hi"}]
REPLY = [{"role": "assistant", "content": "Yo"}]
PROMPT, WHOLE = "User: Hi\nAssistant:", "User: Hi\nAssistant: Yo"


class GotError(Exception):
    """It carries a reward's arguments out to the test."""


def got(*arguments):
    raise GotError(*[one[0] if isinstance(one, list) else one for one in arguments])


class Scorer:
    keywords = ("responses",)  # as a partial has

    def __call__(self, responses, answer):
        got(responses, answer)

    def probability(self, texts, label=None):
        got(texts, label)


def answered(model, prompt, response):
    prompts = prompt_tokens(model, [Row(prompt, type(prompt)(), columns=COLUMNS)])
    return build_episodes(prompts, model.encode([response]), model.eos_id), prompts


def arguments_of(reward, model, prompt, response):
    with pytest.raises(WorkbookError, match="raised GotError") as raised:
        score(reward, model, *answered(model, prompt, response))
    return raised.value.__cause__.args


@pytest.mark.parametrize(
    ("reward", "wanted"),
    [
        (lambda responses, prompts: got(responses, prompts), ("cd", "ab")),
        (lambda completions, prompts: got(completions, prompts), ("cd", "ab")),
        (lambda responses, prompts, /: got(responses, prompts), ("cd", "ab")),
        (lambda responses: got(responses), ("cd",)),
        (lambda completions: got(completions), ("cd",)),
        (lambda *, texts: got(texts), ("abcd",)),
        (lambda answer, texts: got(answer, texts), (4, "abcd")),
        (lambda responses, answer=None, scale=2: got(responses, answer, scale), ("cd", 4, 2)),
        (lambda responses, **more: got(responses, more["answer"], more["prompts"]), ("cd", 4, "ab")),
        (lambda texts, **more: got(texts, more["answer"]), ("abcd", 4)),
        (lambda completions, text, **_: got(completions, text), ("cd", "a cell")),
        (lambda **more: got(more["completions"]), ("cd",)),
        (lambda text: got(text), ("abcd",)),
        (lambda text, **_: got(text), ("abcd",)),
        (lambda stories, label=2: got(stories, label), ("abcd", 2)),
        (lambda posts, summaries: got(posts, summaries), ("ab", "cd")),
        (lambda *given, **more: got(*given, *more), ("abcd",)),
        (partial(lambda responses, answer, **_: got(responses, answer), answer=5), ("cd", 5)),
        (partial(lambda scale, stories: got(scale, stories), 3), (3, "abcd")),
        (Scorer(), ("cd", 4)),
        (Scorer().probability, ("abcd", None)),
    ],
)
def test_each_parameter_gets_what_it_names(model, reward, wanted):
    assert arguments_of(reward, model, "ab", "cd") == wanted


def test_a_conversations_prompts_have_the_form_of_its_responses(model):
    for reward, wanted in [
        (lambda texts, prompts: got(texts, prompts), (WHOLE, PROMPT)),
        (lambda responses, prompts: got(responses, prompts), (" Yo", PROMPT)),
        (lambda prompts, responses, answer: got(responses, prompts), (" Yo", PROMPT)),
        (lambda prompts, completions: got(completions, prompts), (REPLY, ASK)),
    ]:
        assert arguments_of(reward, model, ASK, " Yo") == wanted


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda responses, answers: 0, "needs 'answers', which is no column of eval_data.*responses.*answer, text"),
        (lambda texts, answers: 0, "needs 'answers'"),
        (lambda replies, answer: 0, "needs 'replies'"),
        (lambda prompts, replies: 0, "needs 'replies'"),
        (lambda one, two, three: 0, "needs 'one'"),
        (lambda prompts: 0, "No parameter"),
        (lambda answer: 0, "No parameter"),
        (lambda text, answer, **_: 0, "No parameter"),
        (lambda: 0, "No parameter"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(reward, cause):
    with pytest.raises(WorkbookError, match=cause):
        check_arguments(reward, COLUMNS, "eval_data")


def test_dense_rewards_are_refused_for_a_function_of_the_responses(model, episodes):
    with pytest.raises(WorkbookError, match="one list of texts"):
        with_dense_rewards(lambda responses: [0] * len(responses), model, episodes)


@pytest.mark.parametrize("index", [None, ["a", "b"], [7, 3]])
def test_a_sorted_series_is_refused(model, episodes, index):
    with pytest.raises(WorkbookError, match="reordered"):
        score(lambda texts: pd.Series([2, 1], index).sort_values(), model, episodes[:2])


class Flat:
    def reset(self):
        return "go"

    def step(self, action):
        return "", 0.35, True


def train_and_check(method, model, folder, reward, steps=3, batch_size=4, resume=None, num_processes=1, **settings):
    source = {"environment": Flat} if reward is Flat else {"reward": reward}
    settings |= {"group_size": 2, "max_new_tokens": 2} if method is GRPO else {"response_length": (2, 2)}
    prompts = [{}] if reward is Flat else ["a", "bb"]
    learner = method(model, prompts, **source, steps=steps, batch_size=batch_size, **settings)
    with closing(Run("test", {}, folder, resume=resume, num_processes=num_processes)) as run:
        learner.fit(run)
        learner.check_result(run.log(method.name).read())


@pytest.mark.filterwarnings("ignore:For some responses")
@pytest.mark.parametrize("method", [PPO, GRPO])
@pytest.mark.parametrize(
    "reward", [lambda texts: [0.35] * len(texts), lambda responses: [None] * len(responses), Flat], ids=range(3)
)
def test_a_reward_that_is_constant_to_the_end_is_an_error(model, tmp_path, method, reward):
    with pytest.raises(WorkbookError, match="Nothing was learned"):
        train_and_check(method, model, tmp_path, reward, steps=4, log_every=3)


def test_grpo_learns_nothing_from_a_reward_of_the_prompt_alone(model, tmp_path):
    with pytest.raises(WorkbookError, match="Nothing was learned"):
        train_and_check(GRPO, model, tmp_path, lambda prompts, responses: list(map(len, prompts)))


@pytest.mark.parametrize(("method", "batch_size"), [(PPO, 4), (PPO, 1), (GRPO, 4)])
def test_one_reward_that_differs_is_enough_even_before_a_resume(model, tmp_path, method, batch_size):
    def rare(responses, trainer_state):
        return [trainer_state.global_step == 1, *[0] * (len(responses) - 1)]

    train_and_check(method, model, tmp_path, rare, steps=2, batch_size=batch_size)
    train_and_check(method, model, tmp_path, rare, steps=4, batch_size=batch_size, resume=True)


@pytest.mark.parametrize("answer", [{0: -10, 1: -20}, {1, 2}, "12", b"12", pd.DataFrame([[1, 2], [3, 4]])], ids=type)
def test_what_is_no_list_of_rewards_is_refused(model, episodes, answer):
    with pytest.raises(WorkbookError, match="must return a list of numbers"):
        score(lambda texts: answer, model, episodes[:2])


@pytest.mark.parametrize("kind", [tuple, iter, np.array, torch.tensor, pd.Series])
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


@pytest.mark.slow
def test_two_processes_judge_the_rewards_of_both(model, tmp_path):
    def by_rank(responses):
        return [torch.distributed.is_initialized() and torch.distributed.get_rank()] * len(responses)

    train_and_check(PPO, model, tmp_path / "by_rank", by_rank, steps=1, batch_size=8, num_processes=2)
    with pytest.raises(WorkbookError, match="Nothing was learned"):
        train_and_check(GRPO, model, tmp_path / "flat", Flat, steps=1, num_processes=2)
