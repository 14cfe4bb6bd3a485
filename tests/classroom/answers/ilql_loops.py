"""With plain loops, lists, `random` and `.detach()`. Its rollout feeds only the unfinished rows."""

import copy
import random

import torch


def my_batches(data, batch_size):
    order = list(range(len(data["tokens"])))
    while True:
        random.shuffle(order)
        for first in range(0, len(order), batch_size):
            yield {key: data[key][order[first : first + batch_size]] for key in data}


def my_q_targets(rewards, v, mask, gamma):
    targets = []
    for r, values, m in zip(rewards.tolist(), v.tolist(), mask.tolist(), strict=True):
        later = [*m[1:], False]
        targets.append([r[t] + gamma * values[t + 1] * later[t] if m[t] else 0.0 for t in range(len(r))])
    return torch.tensor(targets)


def my_expectile_loss(q, v, mask, tau):
    u = q[mask].detach() - v[mask]
    return (tau * (u[u > 0] ** 2).sum() + (1 - tau) * (u[u <= 0] ** 2).sum()) / len(u)


def my_ilql_loss(critic, target, batch, settings):
    tokens, mask = batch["tokens"], batch["mask"]
    q, v = critic(tokens)[0], critic(tokens)[1]
    y = q_targets(batch["rewards"], v.detach(), mask, settings.gamma)
    return ((q - y)[mask] ** 2).mean() + expectile_loss(target(tokens)[0].detach(), v[:, :-1], mask, settings.tau)


def my_update_target(target, critic, alpha):
    for slow, fast in zip(target.parameters(), critic.parameters(), strict=True):
        slow.data = (1 - alpha) * slow.data + alpha * fast.data


def my_steered_logits(logits, q, beta, top_k):
    result = torch.full_like(logits, float("-inf"))
    for i in range(len(logits)):
        best = logits[i].argsort(descending=True)[:top_k]
        result[i, best] = logits[i, best] + beta * q[i, best]
    return result


def my_rollout(next_logits, prompts, eos, max_new_tokens):
    rows = prompts.tolist()
    start = len(rows[0])
    alive = list(range(len(rows)))
    for _ in range(max_new_tokens):
        if not alive:
            break
        probs = next_logits(torch.tensor([rows[i] for i in alive])).detach().softmax(-1)
        for i, token in zip(alive, torch.multinomial(probs, 1)[:, 0].tolist(), strict=True):
            rows[i].append(token)
        alive = [i for i in alive if rows[i][-1] != eos]
    width = max(map(len, rows))
    mask = [[start - 1 <= t < len(row) - 1 for t in range(width - 1)] for row in rows]
    return torch.tensor([row + [eos] * (width - len(row)) for row in rows]), torch.tensor(mask)


def my_train(critic, optimizer, data, settings):
    target = copy.deepcopy(critic)
    for step, batch in enumerate(batches(data, settings.batch_size)):
        if step == settings.steps:
            break
        ilql_loss(critic, target, batch, settings).backward()
        optimizer.step()
        critic.zero_grad()
        update_target(target, critic, settings.alpha)
