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


def my_group_advantages(scores, group_size, scale):
    groups = scores.unflatten(0, (-1, group_size))
    std, mean = torch.std_mean(groups, 1, keepdim=True)
    return ((groups - mean) / (std + 1e-4 if scale else 1)).flatten()


def my_kl_term(log_probs, reference_log_probs, old_log_probs):
    log_u = reference_log_probs - log_probs
    return (log_probs - old_log_probs).exp() * (log_u.expm1() - log_u)


@torch.no_grad()
def my_collect(network, reference, task, settings):
    prompts = task.prompts(settings.n_prompts)[:, None].expand(-1, settings.group_size, -1).flatten(0, 1)
    tokens, mask = rollout(lambda rows: network.next_logits(rows), prompts, task.eos, task.max_new_tokens)
    theirs, old = (action_log_probs(one(tokens), tokens) * mask for one in (reference, network))
    advantages = group_advantages(task.score(tokens, mask), group_size=settings.group_size, scale=settings.scale)
    advantages = torch.einsum("b,bt->bt", advantages, mask.float())
    return {
        "advantages": advantages,
        "reference_log_probs": theirs,
        "old_log_probs": old,
        "mask": mask,
        "tokens": tokens,
    }


def my_grpo_loss(network, batch, settings):
    new = action_log_probs(network(batch["tokens"]), batch["tokens"]) * batch["mask"]
    ratio = (new - batch["old_log_probs"]).exp()
    both = torch.stack([ratio, ratio.clip(1 - settings.clip, 1 + settings.clip)]) * -batch["advantages"]
    losses = both.amax(0) + settings.kl_coef * kl_term(new, batch["reference_log_probs"], batch["old_log_probs"])
    return (losses * batch["mask"]).sum() / batch["mask"].sum()


def my_train(network, optimizer, task, settings):
    reference = copy.deepcopy(network).requires_grad_(False).eval()
    for _ in range(settings.steps):
        batch = collect(network, reference, task, settings)
        orders = torch.rand(settings.epochs, len(batch["mask"])).argsort(1)
        for rows in itertools.chain(*(order.split(settings.minibatch_size) for order in orders)):

            def closure(rows=rows, batch=batch):
                optimizer.zero_grad(set_to_none=False)
                loss = grpo_loss(network, {key: value.index_select(0, rows) for key, value in batch.items()}, settings)
                loss.backward()
                return loss

            optimizer.step(closure)
