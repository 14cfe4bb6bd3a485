"""PPO in two releases of TRL, each set up for the same work as ours. These run in environments of their own."""

import tempfile
import warnings
from collections.abc import Iterator

import torch
import transformers
from peft import LoraConfig
from workloads import LORA, PPO, reward, token_rows

warnings.simplefilter("ignore")
ADAPTER = LoraConfig(**LORA, target_modules="all-linear", task_type="CAUSAL_LM")


def tokenizer_of(model: str) -> transformers.PreTrainedTokenizerBase:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def trl_0_11(model: str, microbatch: int, bf16: bool = False, epochs: int = PPO["epochs"]) -> Iterator[None]:
    from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
    from trl.trainer.utils import disable_dropout_in_model

    tokenizer = tokenizer_of(model)
    network = AutoModelForCausalLMWithValueHead.from_pretrained(model, peft_config=ADAPTER, torch_dtype=torch.float32)
    disable_dropout_in_model(network)
    config = PPOConfig(
        batch_size=PPO["batch"],
        mini_batch_size=microbatch,
        gradient_accumulation_steps=PPO["batch"] // microbatch,
        ppo_epochs=epochs,
        learning_rate=PPO["lr"],
        accelerator_kwargs={"mixed_precision": "bf16" if bf16 else "no"},
    )
    trainer = PPOTrainer(config, network, None, tokenizer)
    prompts = [torch.tensor(row, device=trainer.current_device) for row in token_rows([PPO["prompt"]] * PPO["batch"])]
    sampling = {
        "max_new_tokens": PPO["response"],
        "do_sample": True,
        "top_k": 0,
        "pad_token_id": tokenizer.eos_token_id,
    }
    while True:
        yield
        responses = trainer.generate(prompts, return_prompt=False, batch_size=PPO["batch"], **sampling)
        trainer.step(prompts, responses, list(torch.tensor(reward(tokenizer.batch_decode(responses)))))


def trl_1_12(
    model: str, microbatch: int, bf16: bool = False, epochs: int = PPO["epochs"], toy_critic: bool = False
) -> Iterator[None]:
    """It needs separate reward and value models. The reward model here costs nothing, like our reward.

    The value model is the cheapest that reads the same model's states: a head on its frozen trunk. A `toy_critic`
    would learn little, but shows what the rest costs.
    """
    from datasets import Dataset
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    transformers.logging.set_verbosity_error()
    tokenizer, network = tokenizer_of(model), transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    tiny = transformers.GPT2Config(vocab_size=network.config.vocab_size, n_embd=4, n_layer=1, n_head=1, num_labels=1)
    scorer, critic = (transformers.GPT2ForSequenceClassification(tiny) for _ in range(2))
    if not toy_critic:
        critic = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, dtype="float32")
        critic.base_model.requires_grad_(False)
    prompts = Dataset.from_dict({"input_ids": token_rows([PPO["prompt"]] * PPO["batch"])})
    with tempfile.TemporaryDirectory() as scratch:
        config = PPOConfig(
            scratch,
            per_device_train_batch_size=microbatch,
            gradient_accumulation_steps=PPO["batch"] // microbatch,
            total_episodes=PPO["batch"],
            num_ppo_epochs=epochs,
            response_length=PPO["response"],
            temperature=1.0,
            learning_rate=PPO["lr"],
            lr_scheduler_type="constant",
            num_sample_generations=0,
            gradient_checkpointing=False,
            bf16=bf16,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = PPOTrainer(config, tokenizer, network, None, scorer, prompts, critic, peft_config=ADAPTER)
        while True:
            yield
            trainer.train()
