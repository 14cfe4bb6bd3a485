"""What a reward function reads of a text that is past its limit."""

import pytest

from course_lib import WorkbookError, load_model, load_policy
from course_lib.core.episodes import unpadded
from course_lib.core.messages import Row
from course_lib.policies.adapters import Lora, add_adapter
from course_lib.policies.reward_function import RewardModel, encode_for_scoring
from course_lib.policies.text_policy import save_model
from course_lib.runtime.storage import write_record

TURNS = {"system": "S" + "s" * 38 + "!", "user": "U" + "u" * 38 + "?", "assistant": "Yes."}
CHAT = [{"role": role, "content": content} for role, content in TURNS.items()]


def read(model, row, limit):
    return model.tokenizer.decode(unpadded(encode_for_scoring(model, [row], limit))[0])


@pytest.mark.parametrize(
    ("chat_format", "expected"),
    [
        ("template", "<s>system\nSss!</s>\n<s>user\nUuu?</s>\n<s>assistant\nYes.</s>"),
        ("plain", "System: Sss!\nUser: Uuu?\nAssistant: Yes.<eos>"),
    ],
)
def test_a_long_conversation_is_cut_inside_its_messages(chat_folder, chat_format, expected):
    model = load_model(chat_folder, "fp32")
    model.chat_format = chat_format
    whole = encode_for_scoring(model, [Row([], CHAT)], None)
    assert read(model, Row([], CHAT), int(whole.lengths) - 2 * 36).rstrip() == expected
    with pytest.raises(WorkbookError, match="too many turns"):
        read(model, Row([], CHAT), 16)


def test_a_long_text_loses_its_middle_unless_it_is_written_in_the_template(chat_folder):
    model = load_model(chat_folder, "fp32")
    assert read(model, "0123456789", 5) == "0189<eos>"
    assert read(model, "", 5) == "<eos><eos>"
    with pytest.raises(WorkbookError, match="Give it as messages"):
        read(model, model.tokenizer.apply_chat_template(CHAT, tokenize=False), 64)


def test_a_run_with_no_max_tokens_reads_up_to_the_models_context(model, tmp_path):
    reward = RewardModel(add_adapter(model, Lora())).requires_grad_(False)
    reward.head.weight.normal_()
    save_model(model, tmp_path / "sft")
    reward.save(tmp_path / "reward", "sft")
    write_record(tmp_path / "run.json", {"config": {"max_tokens": None, "precision": "fp32"}})
    texts = ["a" * n + middle + "a" * n for n in (63, 64) for middle in "xy"]  # the context is 128, with EOS
    fits, fits_too, cut, cut_too = load_policy(tmp_path)(texts)
    assert fits != pytest.approx(fits_too) and cut == pytest.approx(cut_too)
