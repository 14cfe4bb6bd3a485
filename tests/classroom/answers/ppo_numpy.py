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


def my_token_rewards(scores, log_probs, reference_log_probs, mask, kl_coef):
    rewards = (-kl_coef * (log_probs - reference_log_probs)).masked_fill(~mask, 0)
    last = mask.shape[1] - 1 - mask.flip(1).float().argmax(1, keepdim=True)
    return rewards.scatter_add(1, last, scores[:, None].to(rewards.dtype))


def my_gae(rewards, values, mask, gamma, lam):
    """By the recursion of the λ-return."""
    r, v, m = rewards.detach().numpy(), values.detach().numpy(), mask.numpy()
    returns = np.zeros((len(r), r.shape[1] + 1), np.float32)
    goes_on = np.c_[m[:, 1:], np.zeros(len(r), bool)]
    for t in range(r.shape[1] - 1, -1, -1):
        future = (1 - lam) * v[:, t + 1] + lam * returns[:, t + 1]
        returns[:, t] = np.where(m[:, t], r[:, t] + gamma * future * goes_on[:, t], 0)
    return torch.from_numpy((returns[:, :-1] - v[:, :-1]) * m), torch.from_numpy(returns[:, :-1])


def my_collect(network, reference, task, settings):
    with torch.set_grad_enabled(False):
        tokens, mask = my_rollout(network.next_logits, task.prompts(settings.batch_size), task.eos, task.max_new_tokens)
        scores = task.score(tokens, mask)
        logits, values = map(torch.cat, zip(*(network(chunk) for chunk in tokens.chunk(3)), strict=True))
        old, theirs = (my_action_log_probs(one, tokens) for one in (logits, reference(tokens)[0]))
    rewards = my_token_rewards(scores, old, theirs, mask, settings.kl_coef)
    advantages, returns = my_gae(rewards, values, mask, settings.gamma, settings.lam)
    chosen = advantages[mask].numpy()
    advantages = ((advantages - float(chosen.mean())) / (float(chosen.std()) + 1e-6)).masked_fill(~mask, 0)
    batch = {"tokens": tokens, "mask": mask, "old_log_probs": old, "returns": returns, "advantages": advantages}
    return batch | {"scores": scores}


def my_ppo_loss(network, batch, settings):
    logits, values = network(batch["tokens"])
    ratio = torch.exp(my_action_log_probs(logits, batch["tokens"]) - batch["old_log_probs"])
    a = batch["advantages"]
    surrogate = torch.min(ratio * a, a + settings.clip * a.abs())
    losses = settings.value_coef * (values[:, :-1] - batch["returns"]).pow(2) - surrogate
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
            (share * my_ppo_loss(self.network, part, self.settings)).backward()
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
