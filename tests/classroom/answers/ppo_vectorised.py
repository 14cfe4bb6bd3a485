"""Vectorised, with Gumbel noise, `torch.distributions`, closures and `autograd.grad`. It never stops early."""

import copy
import itertools

import torch
import torch.nn.functional as F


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


def my_action_log_probs(logits, tokens):
    return torch.distributions.Categorical(logits=logits[:, :-1]).log_prob(tokens[:, 1:])


def my_token_rewards(scores, log_probs, reference_log_probs, mask, kl_coef):
    is_last = mask & ~F.pad(mask[:, 1:], (0, 1))
    return torch.where(mask, is_last * scores[:, None] - kl_coef * (log_probs - reference_log_probs), 0)


def my_gae(rewards, values, mask, gamma, lam):
    v = values[:, :-1] * mask
    deltas = (rewards + gamma * F.pad(v[:, 1:], (0, 1)) - v) * mask
    t = torch.arange(mask.shape[1])
    advantages = deltas @ ((gamma * lam) ** (t[:, None] - t).clamp(min=0)).tril() * mask
    return advantages, advantages + v


@torch.no_grad()
def my_collect(network, reference, task, settings):
    prompts = task.prompts(count=settings.batch_size)
    tokens, mask = rollout(
        next_logits=network.next_logits, prompts=prompts, eos=task.eos, max_new_tokens=task.max_new_tokens
    )
    (theirs, _), (ours, values) = reference(tokens), network(tokens)
    old = action_log_probs(ours, tokens) * mask
    rewards = token_rewards(
        task.score(tokens, mask), old, action_log_probs(theirs, tokens), mask, kl_coef=settings.kl_coef
    )
    advantages, returns = gae(rewards, values, mask, gamma=settings.gamma, lam=settings.lam)
    std, mean = torch.std_mean(advantages.masked_select(mask), correction=0)
    whitened = (advantages - mean) / (std + 1e-6) * mask
    return {"advantages": whitened, "returns": returns, "old_log_probs": old, "mask": mask, "tokens": tokens}


def my_ppo_loss(network, batch, settings):
    logits, values = network(batch["tokens"])
    ratio = (action_log_probs(logits, batch["tokens"]) - batch["old_log_probs"]).exp()
    both = torch.stack([ratio, ratio.clip(1 - settings.clip, 1 + settings.clip)]) * -batch["advantages"]
    losses = both.amax(0) + settings.value_coef * F.mse_loss(values[:, :-1], batch["returns"], reduction="none")
    return (losses * batch["mask"]).sum() / batch["mask"].sum()


def my_train(network, optimizer, task, settings):
    reference = copy.deepcopy(network).requires_grad_(False).eval()
    for _ in range(settings.steps):
        batch = collect(network, reference, task, settings)
        orders = torch.rand(settings.epochs, len(batch["mask"])).argsort(1)
        for rows in itertools.chain(*(order.split(settings.minibatch_size) for order in orders)):

            def closure(rows=rows, batch=batch):
                optimizer.zero_grad(set_to_none=False)
                loss = ppo_loss(network, {key: value.index_select(0, rows) for key, value in batch.items()}, settings)
                loss.backward()
                return loss

            optimizer.step(closure)
