"""Cloning refuses to teach a stop token that frozen, untrained embeddings cannot write."""

import pytest
import torch
import transformers

from course_lib import WorkbookError, load_model
from course_lib.core.episodes import build_episodes
from course_lib.methods.cloning import Cloning

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chats(model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    reply = [*model.encode(["The capital of France is Paris."])[0], model.template.stop_ids[0]]
    return build_episodes([prompt] * 2, [reply] * 2, model.eos_id, stop_ids=model.stop_ids)


@torch.no_grad()
def test_only_a_frozen_row_that_has_a_twin_is_refused(chat_folder, episodes):
    model = load_model(chat_folder, "fp32")
    Cloning(model, chats(model), tuning="lora")
    stop, rows = model.template.stop_ids[0], model.embeddings
    rows[stop] = rows[-1] + 1e-3
    for settings in ({"tuning": "lora"}, {"n_layers_unfrozen": 1}, {"train_embeddings": False}):
        with pytest.raises(WorkbookError, match=r"never trained on </s>.*tuning='full'.*chat_format='plain'"):
            Cloning(model, chats(model), **settings)
    Cloning(model, chats(model), tuning="full")
    Cloning(model, episodes, tuning="lora")  # plain text, which does not hold that token

    model.network.model.norm.weight.mul_(1000)  # with states this large, a small difference is enough
    state = model.states(chats(model))[-1]
    rows[stop] = rows[-1] + 0.01 * state / state.norm()
    Cloning(model, chats(model), tuning="lora")


@pytest.mark.slow
def test_a_real_base_model_is_refused_and_its_instruction_tuned_one_is_not(tmp_path):
    instruct = load_model(INSTRUCT, "fp32")
    Cloning(instruct, chats(instruct), tuning="lora")

    transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(tmp_path)
    instruct.tokenizer.save_pretrained(tmp_path)
    base = load_model(tmp_path, "fp32")
    with pytest.raises(WorkbookError, match=r"never trained on <\|im_end\|>"):
        Cloning(base, chats(base), tuning="lora")
