"""Vectorised, with Gumbel noise, `torch.distributions`, closures and `autograd.grad`. It never stops early."""

import copy
import itertools

import torch
import torch.nn.functional as F


def my_batches(data, batch_size):
    passes = (torch.randperm(len(data["mask"])).split(batch_size) for _ in itertools.count())
    return ({key: value[rows] for key, value in data.items()} for rows in itertools.chain.from_iterable(passes))


@torch.no_grad()
def my_q_targets(rewards, v, mask, gamma):
    return torch.where(mask, rewards + gamma * v[:, 1:] * F.pad(mask[:, 1:], (0, 1)), 0)


def my_expectile_loss(q, v, mask, tau):
    u = q.detach() - v
    return ((tau - (u < 0).float()).abs() * u.square() * mask).sum() / mask.sum()


def my_ilql_loss(critic, target, batch, settings):
    with torch.no_grad():
        slow_q, _ = target(batch["tokens"])
    q, v = critic(batch["tokens"])
    mask = batch["mask"]
    y = q_targets(batch["rewards"], v, mask, gamma=settings.gamma)
    return F.mse_loss(q[mask], y[mask]) + expectile_loss(slow_q, v[:, :-1], mask, tau=settings.tau)


@torch.no_grad()
def my_update_target(target, critic, alpha):
    torch._foreach_lerp_(list(target.parameters()), list(critic.parameters()), alpha)


def my_steered_logits(logits, q, beta, top_k):
    kept = torch.zeros_like(logits, dtype=torch.bool).scatter(1, logits.topk(top_k).indices, True)
    return (logits.log_softmax(1) + beta * (q - q.mean(1, keepdim=True))).where(kept, -torch.inf).log_softmax(1)


@torch.no_grad()
def my_rollout(next_logits, prompts, eos, max_new_tokens):
    n = prompts.shape[1]
    tokens = F.pad(prompts, (0, max_new_tokens), value=eos)
    for t in range(n, n + max_new_tokens):
        logits = next_logits(tokens[:, :t])
        drawn = (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)
        tokens[:, t] = drawn.masked_fill((tokens[:, n:t] == eos).any(1), eos)
    is_eos = (tokens[:, n:] == eos).long()
    return tokens, F.pad(is_eos.cumsum(1) - is_eos == 0, (n - 1, 0))


def my_train(critic, optimizer, data, settings):
    target = copy.deepcopy(critic).requires_grad_(False)
    weights = [weight for weight in critic.parameters() if weight.requires_grad]
    for batch in itertools.islice(batches(data, settings.batch_size), settings.steps):
        grads = torch.autograd.grad(ilql_loss(critic, target, batch, settings), weights, allow_unused=True)
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        optimizer.step()
        update_target(target, critic, alpha=settings.alpha)
