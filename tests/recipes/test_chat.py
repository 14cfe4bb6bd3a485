"""The calls on a chat model: what it reads, what a reward is given, and what is measured before and after."""

import json
import math
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
import trl.rewards

import course_lib
from course_lib import WorkbookError, load_model, load_policy
from course_lib.core.chat import marked_tokens, prompt_tokens, turn_episodes
from course_lib.core.episodes import build_episodes
from course_lib.core.judges import Classifier
from course_lib.core.messages import Row
from course_lib.core.rewards import score, scores_apart, with_dense_rewards
from course_lib.recipes import calls

ASK, REPLY, THANKS = (
    {"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Yo"), ("user", "thanks"))
)
READ = "<s>user\nHi</s>\n<s>assistant\n⟦Yo</s>⟧"
NO = {"role": "assistant", "content": "No"}
SECOND_TRY = {"prompt": [ASK, NO, ASK], "completion": [REPLY]}
ONLINE = {"steps": 1, "batch_size": 4}


def results(folder="out"):
    return json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))


def example(name, model, rows, *arguments, **settings):
    getattr(course_lib, f"train_{name}")(model, rows, *arguments, output_dir="out", **{"steps": 1} | settings)
    return results()["data"]["examples"][0]


def lengths(texts):
    return [len(text) for text in texts]


@pytest.mark.parametrize(
    ("model", "row", "settings", "read"),
    [
        ("chat", {"messages": [ASK, REPLY]}, {"chat_format": "plain"}, "User: Hi\nAssistant:⟦ Yo<eos>⟧"),
        ("chat", {"messages": [ASK, REPLY, THANKS]}, {}, READ),
        ("chat", {"question": "Hi", "answer": "Yo"}, {}, READ),
        ("chat", {"prompt": "Hi", "completion": "Yo"}, {"as_chat": False}, "Hi⟦ Yo<eos>⟧"),
        ("chat", SECOND_TRY, {}, f"<s>user\nHi</s>\n<s>assistant\nNo</s>\n{READ}"),
        ("base", SECOND_TRY, {}, "User: Hi\nAssistant: No<eos>\nUser: Hi\nAssistant:⟦ Yo<eos>⟧"),
        ("base", {"instruction": "Double it.", "input": "4", "output": "8"}, {}, "Double it.\n\n4⟦ 8<eos>⟧"),
        ("base", {"prompt": "print(", "completion": "1)"}, {}, "print(⟦1)<eos>⟧"),
        ("base", {"text": "很好"}, {}, "⟦很好<eos>⟧"),
    ],
)
def test_what_the_model_reads(model, row, settings, read):
    assert example("bc", model, [row], **settings) == read


def test_a_policy_writes_in_the_format_that_it_was_trained_in():
    alpaca = [{"instruction": "Hi", "output": "Yo"}]
    course_lib.train_bc("chat", alpaca, output_dir="alpaca", lr=0.02, steps=40, batch_size=2)
    assert load_policy("alpaca").generate(["Hi", [ASK]], temperature=0) == ["Yo", "Yo"]  # it stops at </s>
    assert example("dpo", "alpaca", [{"prompt": "Hi", "chosen": "Yo", "rejected": "No"}]) == READ

    policy = course_lib.train_bc("chat", [{"messages": [ASK, REPLY]}], output_dir="talk", steps=1, chat_format="plain")
    assert load_policy("talk").model.decode(prompt_tokens(policy.model, [[ASK]])) == ["User: Hi\nAssistant:"]
    with pytest.raises(WorkbookError, match="has no chat template"):
        course_lib.train_bc("base", ["a b"], chat_format="template")


def test_a_prompt_from_apply_chat_template_keeps_its_tokens_and_typed_text_makes_none():
    model = load_model("chat")
    made = partial(model.tokenizer.apply_chat_template, [ASK], add_generation_prompt=True)
    assert prompt_tokens(model, [made(tokenize=False), [ASK]]) == [made().input_ids] * 2
    whole = marked_tokens(model, [Row([ASK], [REPLY])])
    assert marked_tokens(model, [Row(made(tokenize=False), reply) for reply in ("Yo", "Yo</s>\n")]) == whole * 2


def test_tools_go_through_the_template_or_the_row_is_refused():
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    rows = [{"messages": [ASK, REPLY]}, {"messages": [ASK, {"role": "assistant", "content": "", "tool_calls": [call]}]}]
    for model in ("base", "chat"):
        with pytest.raises(WorkbookError, match=r"Row 2 of the table.* tool"):
            course_lib.train_bc(model, rows, steps=1)
    Path("chat/chat_template.jinja").write_text(
        Path("chat/chat_template.jinja")
        .read_text()
        .replace("{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}")
    )
    assert example("bc", "chat", rows[::-1]).endswith('⟦{"name": "add", "arguments": {"a": 1}}</s>⟧')


def test_a_template_that_writes_the_date_gets_the_day_on_which_the_run_began(monkeypatch, capsys):
    Path("chat/chat_template.jinja").write_text(
        "{{ strftime_now('%Y') }}" + Path("chat/chat_template.jinja").read_text()
    )
    train = partial(example, "bc", "chat", [{"messages": [ASK, REPLY]}], resume=True)
    monkeypatch.setattr(calls.Call, "start_date", "2001-01-01")
    assert train() == train() == f"2001{READ}"
    assert "only loaded" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["ppo", "grpo"])
@pytest.mark.usefixtures("ties_allowed")
def test_a_reward_by_name_gets_each_responses_own_row(method):
    rows = [{"prompt": [{"role": "user", "content": str(n)}], "answer": 2 * n} for n in range(13)]
    tokenizer, seen = transformers.AutoTokenizer.from_pretrained("chat"), []

    def keyed(prompts, completions, completion_ids, answer, trainer_state, log_metric, **kwargs):
        assert [2 * int(prompt[0]["content"]) for prompt in prompts] == answer
        for (message,), tokens in zip(completions, completion_ids, strict=True):
            text = tokenizer.decode([token for token in tokens if token not in (0, 257, 258)])
            assert message == {"role": "assistant", "content": text}
        seen.append(trainer_state.global_step)
        log_metric("seven", 7), log_metric("constant", -99)
        return [None if key % 4 else 1.0 for key in answer]

    async def constant(completions, **kwargs):
        return [2.0] * len(completions)

    options = {"output_dir": "out", "reward_weights": [1, 0.5], "eval_data": rows[9:], "steps": 2, "batch_size": 18}
    getattr(course_lib, f"train_{method}")(
        "chat", rows[:9], [keyed, constant], **options, **({"group_size": 2} if method == "grpo" else {})
    )
    metrics = results()["metrics"]
    assert [metrics[f"reward/{name}"] for name in ("keyed", "constant", "seven")] == [1, 2, 7]
    assert (metrics["reward"], metrics["eval_reward_before"]) == (pytest.approx(1 + 5 / 9), 1.5)
    assert 1 in seen
    assert results()["data"]["examples"][1].startswith("<s>user\n1</s>\n<s>assistant\n⟦")


def answered(model, replies, **columns):
    """Episodes in which the model has written these replies, and their prompts."""
    rows = [Row([ASK], [], columns={name: cells[n] for name, cells in columns.items()}) for n in range(len(replies))]
    prompts, tokens = prompt_tokens(model, rows), model.tokenizer([f"{reply}</s>" for reply in replies]).input_ids
    return build_episodes(prompts, tokens, model.eos_id), prompts


def test_trls_own_rewards():
    model, replies = load_model("chat"), ["<think>a</think>b", "ababab"]
    rewards = [
        trl.rewards.think_format_reward,
        trl.rewards.get_soft_overlong_punishment(max_completion_len=8, soft_punish_cache=4),
        trl.rewards.get_repetition_penalty_reward(ngram_size=2),
    ]
    scores = scores_apart(rewards, model, *answered(model, replies))  # of 5 tokens and of 7
    assert scores["reward/think_format_reward"].tolist() == [1, 0]
    assert scores["reward/soft_overlong_punishment_reward"].tolist() == [-0.25, -0.75]
    assert scores["reward"].tolist() == [0.75, -0.75 - 0.5]


def test_trls_check_of_an_answer():
    model = load_model("chat")
    written = answered(model, [r"\boxed{\frac{1}{2}}", r"\boxed{3}"], solution=["$0.5$", "$0.5$"])
    assert score(trl.rewards.accuracy_reward, model, *written).tolist() == [1, 0]


@pytest.mark.parametrize(("model", "dense"), [("chat", False), ("base", False), ("chat", True)])
def test_a_reward_sees_the_users_last_turn(model, dense):
    rows = [{"messages": [ASK, REPLY, THANKS]}, {"messages": [ASK, REPLY]}]
    thanked = lambda texts: [float(text.endswith("User: thanks\n")) for text in texts]  # noqa: E731
    example("ilql", model, rows, thanked, dense=dense, clone_first=False, beta=1)
    assert results()["data"]["rewards"].startswith("from 0 to 1")


def test_reward_models_read_conversations_in_their_own_templates():
    pairs = [{"prompt": [ASK], "chosen": [REPLY], "rejected": [NO]}]
    course_lib.train_reward_model("chat", pairs, output_dir="rm", lr=0.01, steps=5)
    ours, model = load_policy("rm"), load_model("chat")
    network = transformers.AutoModelForSequenceClassification.from_pretrained("chat", num_labels=1, pad_token_id=0)
    network.save_pretrained(shutil.copytree("chat", "theirs"))

    tokens = [model.tokenizer.apply_chat_template([ASK, reply], return_tensors="pt").input_ids for reply in (REPLY, NO)]
    written = answered(model, ["Yo", "No"])
    assert score(Classifier("theirs"), model, *written).tolist() == pytest.approx(
        [network(one).logits.item() for one in tokens], abs=1e-4
    )
    wanted = [ours.reward.head(ours.reward.model.hidden(one, None)[:, -1]).item() for one in tokens]
    assert score(ours, model, *written).tolist() == ours([[ASK, REPLY], [ASK, NO]]) == pytest.approx(wanted, abs=1e-4)
    assert wanted[0] > wanted[1]


def test_the_held_out_loss_is_that_of_transformers_and_is_measured_once(capsys, monkeypatch):
    unseen = ["xab", "xabababab", "xabab", "xababab"]
    train = partial(course_lib.train_bc, "base", ["xababababab"], output_dir="out", lr=0.02, steps=20, precision="fp32")
    train()
    train(eval_data=unseen, resume=True)
    metrics, said = results()["metrics"], capsys.readouterr().out
    for name, folder in (("eval_loss_before", "base"), ("eval_loss", "out/policy/model")):
        network, tokenizer = (
            kind.from_pretrained(folder) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
        )
        rows = [torch.tensor([[*tokenizer(text).input_ids, 0]]) for text in unseen]
        totals = [network(row, labels=row).loss.item() * len(text) for row, text in zip(rows, unseen, strict=True)]
        mean = sum(totals) / 24
        error = (
            math.sqrt(sum((total - mean * len(text)) ** 2 for total, text in zip(totals, unseen, strict=True)) * 4 / 3)
            / 24
        )
        assert (metrics[name], metrics[f"{name}_stderr"]) == pytest.approx((mean, error), abs=1e-4)

    monkeypatch.setattr(course_lib.recipes.from_texts, "evaluate_cloning", lambda *_: pytest.fail("measured again"))
    train(eval_data=unseen, resume=True)
    assert said[said.index("On 4 held-out rows") : said.index("Saved", said.index("On 4"))] in capsys.readouterr().out


GOOD = [{"prompt": f"{n}", "chosen": "good", "rejected": "bad"} for n in range(40)]
RATED = [{"text": f"{n} {word}", "stars": len(word)} for n in range(20) for word in ("good", "bad")]


@pytest.mark.parametrize(
    ("name", "rows", "arguments", "settings", "figure"),
    [
        ("dpo", GOOD, (), {"lr": 0.01, "steps": 8}, "accuracy"),
        ("reward_model", GOOD, (), {"lr": 0.01, "steps": 8}, "accuracy"),
        ("reward_model", RATED, ("stars",), {"lr": 0.01, "steps": 20}, "accuracy"),
        ("ilql", RATED, ("stars",), {"lr": 0.005, "clone_first": False, "max_new_tokens": 4}, "rating_error"),
    ],
)
def test_each_call_shows_a_gain_on_held_out_rows(name, rows, arguments, settings, figure):
    train = partial(
        getattr(course_lib, f"train_{name}"), "base", rows[:30], *arguments, eval_data=rows[30:], **settings
    )
    train(output_dir="out")
    sign = 1 if figure == "accuracy" else -1
    assert sign * results()["metrics"][f"eval_{figure}_change"] > 0.3
    swapped = [
        row | {"chosen": "bad", "rejected": "good"} if "chosen" in row else row | {"stars": 7 - row["stars"]}
        for row in rows[30:]
    ]
    train(output_dir="out", eval_data=swapped, resume=True)
    assert sign * results()["metrics"][f"eval_{figure}_change"] < -0.3


def test_a_fault_in_eval_data_shows_before_training():
    with pytest.raises(WorkbookError, match="Unknown column 'chosen'"):
        course_lib.train_dpo("base", GOOD, eval_data=["a"], output_dir="out")
    assert not Path("out/checkpoints").exists()


def test_beta_spends_the_budget_unless_it_is_given(capsys):
    train = partial(
        course_lib.train_ilql,
        "base",
        RATED,
        "stars",
        output_dir="out",
        clone_first=False,
        max_new_tokens=8,
        resume=True,
    )
    for budget in (0.1, 0.4):
        train(kl_budget=budget)
        spent = load_policy("out").sample([row["text"][0] for row in RATED] * 8, seed=5).note("kl").mean()
        assert spent == pytest.approx(budget, rel=0.25)
    assert "only loaded" in capsys.readouterr().out
    assert train().sampling.beta == load_policy("out").sampling.beta == results()["data"]["beta"]
    assert train(output_dir="named", beta=6).sampling.beta == load_policy("named").sampling.beta == 6


@pytest.mark.parametrize("weights", ["bf16", pytest.param("4bit", marks=pytest.mark.slow)])
def test_every_call_takes_frozen_weights_in_fewer_bits(weights):
    common, bits = {"frozen_weights": weights, "steps": 1, "batch_size": 4}, {"bf16": 16, "4bit": 4}[weights]
    course_lib.train_bc("base", RATED, output_dir="bc", lr=0.05, **common)
    reward = course_lib.train_reward_model("bc", GOOD, output_dir="rm", lr=0.05, **common)
    assert load_policy("rm")(["a good", "b"]) == pytest.approx(reward(["a good", "b"]), abs=1e-3)
    for name, arguments, settings in (
        ("dpo", (GOOD,), {}),
        ("ppo", (["a"], "./rm"), {"response_length": (2, 2)}),
        ("grpo", (["a"], lambda texts: list(range(len(texts)))), {"max_new_tokens": 2}),
        ("ilql", (RATED, "stars"), {"cloning.steps": 1, "beta": 1}),
        ("lhts", (), {"context": 4}),
    ):
        policy = getattr(course_lib, f"train_{name}")("bc", *arguments, output_dir=name, **common, **settings)
        assert policy.model.bits == load_policy(name).model.bits == bits
        assert load_policy(name).generate(["a"], temperature=0) == policy.generate(["a"], temperature=0)


@pytest.mark.usefixtures("ties_allowed")
def test_the_post_training_script(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["post_train.py", "--model", "chat", "--quick", "--output-dir", "post"])
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "post_train.py"))
    assert capsys.readouterr().out.count("On 8 held-out rows") == 3
    for stage in ("cloning", "dpo"):
        shutil.rmtree(f"post/{stage}")
    asked = script["question"](10, 20, 30)
    theirs = script["chat"](asked, do_sample=False, max_new_tokens=12)[0]["generated_text"][-1]["content"]
    assert load_policy("post/grpo").generate([asked], temperature=0) == [theirs]


@pytest.mark.parametrize("name", ["chat", "base"])
def test_dense_rewards_and_cut_rows_read_the_transcript_so_far(name):
    model, row, seen = load_model(name), Row([ASK], [REPLY, ASK, NO, THANKS]), set()
    marked, start = marked_tokens(model, [row]), "User: Hi\nAssistant: "
    with_dense_rewards(
        lambda texts: seen.update(texts) or lengths(texts), model, turn_episodes(model, marked, 99), rows=[row]
    )
    endings = ["", "Y", "Yo", *(f"Yo\n{start}{end}" for end in ("", "N", "No", "No\nUser: thanks\n"))]
    assert seen == {start + ending for ending in endings}
    cut = turn_episodes(model, marked, len(marked[0]) - 2)
    assert score(lambda texts: [texts == [f"{start}Yo\n{start}N"]], model, cut, [row]).tolist() == [1]


def test_one_long_held_out_prompt_does_not_shorten_the_others_samples():
    rows = [{"prompt": "a" * size, "completion": "b" * size} for size in (1, 2, 3, 4, 5, 6, 500)]
    example(
        "ilql",
        "base",
        rows[:3],
        lengths,
        eval_data=rows[3:],
        max_tokens=128,
        clone_first=False,
        beta=1,
        precision="fp32",
    )
    assert results()["metrics"]["eval_length"] > 15
    with pytest.raises(WorkbookError, match=r"answer.*eval_data"):
        course_lib.train_grpo(
            "base", [{"prompt": "a", "answer": 1}], lambda completions, answer, **_: [], eval_data=["b"]
        )
