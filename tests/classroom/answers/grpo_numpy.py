"""With numpy, a DataLoader, classes, chunked passes and accumulated gradients. No function calls a check's result."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, StackDataset


def my_rollout(next_logits, prompts, eos, max_new_tokens):
    rng = np.random.default_rng(np.random.randint(2**31))
    tokens, done = prompts.numpy().copy(), np.zeros(len(prompts), bool)
    mask = np.zeros((len(prompts), prompts.shape[1] - 1), bool)
    while not done.all() and tokens.shape[1] < prompts.shape[1] + max_new_tokens:
        with torch.inference_mode():
            logits = torch.cat([next_logits(chunk) for chunk in torch.from_numpy(tokens).split(200)])
        cumulative = logits.double().softmax(1).numpy().cumsum(1)
        drawn = (cumulative <= rng.random((len(tokens), 1)) * cumulative[:, -1:]).sum(1)
        tokens, mask = np.c_[tokens, np.where(done, eos, drawn)], np.c_[mask, ~done]
        done |= drawn == eos
    return torch.from_numpy(tokens), torch.from_numpy(mask)


def my_action_log_probs(logits, tokens):
    return -F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:], reduction="none")


def my_group_advantages(scores, group_size, scale):
    groups = scores.numpy().reshape(-1, group_size)
    centred = groups - groups.mean(1, keepdims=True)
    if scale:
        centred /= groups.std(1, ddof=1, keepdims=True) + 1e-4
    return torch.from_numpy(centred.ravel())


def my_kl_term(log_probs, reference_log_probs, old_log_probs):
    ratio = (log_probs - old_log_probs).exp()
    return (reference_log_probs - old_log_probs).exp() + ratio * (log_probs - reference_log_probs - 1)


def my_collect(network, reference, task, settings):
    prompts = torch.from_numpy(np.repeat(task.prompts(settings.n_prompts).numpy(), settings.group_size, 0))
    tokens, mask = my_rollout(network.next_logits, prompts, task.eos, task.max_new_tokens)
    batch = {"tokens": tokens, "mask": mask, "scores": task.score(tokens, mask)}
    with torch.set_grad_enabled(False):
        for key, one in (("old_log_probs", network), ("reference_log_probs", reference)):
            batch[key] = torch.cat([my_action_log_probs(one(chunk), chunk) for chunk in tokens.chunk(3)])
    advantages = my_group_advantages(batch["scores"], settings.group_size, settings.scale)
    return batch | {"advantages": advantages[:, None].expand(mask.shape).masked_fill(~mask, 0)}


def my_grpo_loss(network, batch, settings):
    new, a = my_action_log_probs(network(batch["tokens"]), batch["tokens"]), batch["advantages"]
    surrogate = torch.min(torch.exp(new - batch["old_log_probs"]) * a, a + settings.clip * a.abs())
    losses = settings.kl_coef * my_kl_term(new, batch["reference_log_probs"], batch["old_log_probs"]) - surrogate
    return losses.masked_fill(~batch["mask"], torch.nan).nanmean()


class Trainer:
    def __init__(self, network, optimizer, settings):
        self.network, self.optimizer, self.settings = network, optimizer, settings
        self.reference = copy.deepcopy(network)

    def update(self, minibatch):
        self.optimizer.zero_grad()
        for rows in torch.arange(len(minibatch["mask"])).chunk(2):
            part = {key: value[rows] for key, value in minibatch.items()}
            share = part["mask"].sum() / minibatch["mask"].sum()
            (share * my_grpo_loss(self.network, part, self.settings)).backward()
        self.optimizer.step()


def my_train(network, optimizer, task, settings):
    trainer = Trainer(network, optimizer, settings)
    for _ in range(settings.steps):
        network.eval()
        rows = StackDataset(**my_collect(network, trainer.reference, task, settings))
        network.train()
        for _ in range(settings.epochs):
            for minibatch in DataLoader(rows, settings.minibatch_size, shuffle=True):
                trainer.update(minibatch)
