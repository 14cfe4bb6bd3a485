"""With numpy, a DataLoader, classes, chunked passes and accumulated gradients. No function calls a check's result."""

import copy

import numpy as np
import torch
from torch.utils.data import DataLoader, StackDataset


def my_batches(data, batch_size):
    loader = DataLoader(StackDataset(**data), batch_size, shuffle=True)
    while True:
        yield from loader


def my_q_targets(rewards, v, mask, gamma):
    m = mask.numpy()
    later = v.detach().numpy()[:, 1:] * np.c_[m[:, 1:], np.zeros(len(m), bool)]
    return torch.from_numpy((rewards.numpy() + gamma * later) * m)


def my_expectile_loss(q, v, mask, tau):
    u = q.data - v
    return (tau * u.relu() ** 2 + (1 - tau) * (-u).relu() ** 2).masked_fill(~mask, torch.nan).nanmean()


def my_ilql_loss(critic, target, batch, settings):
    mask = batch["mask"]
    (q, v), (slow_q, _) = critic(batch["tokens"]), target(batch["tokens"])
    errors = (q - my_q_targets(batch["rewards"], v, mask, settings.gamma)) * mask
    return errors.flatten() @ errors.flatten() / mask.sum() + my_expectile_loss(slow_q, v[:, :-1], mask, settings.tau)


def my_update_target(target, critic, alpha):
    slow, fast = target.state_dict(), critic.state_dict()
    names = dict(target.named_parameters())
    target.load_state_dict({name: (1 - alpha) * slow[name] + alpha * fast[name] for name in names}, strict=False)


def my_steered_logits(logits, q, beta, top_k):
    ranks = logits.argsort(1, descending=True).argsort(1)
    return (logits + beta * q).masked_fill(ranks >= top_k, -np.inf)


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


def my_train(critic, optimizer, data, settings):
    target, stream = copy.deepcopy(critic).eval(), my_batches(data, settings.batch_size)
    critic.train()
    for _ in range(settings.steps):
        batch = next(stream)
        optimizer.zero_grad()
        for rows in torch.arange(len(batch["mask"])).chunk(2):
            part = {key: value[rows] for key, value in batch.items()}
            (part["mask"].sum() / batch["mask"].sum() * my_ilql_loss(critic, target, part, settings)).backward()
        optimizer.step()
        my_update_target(target, critic, settings.alpha)
