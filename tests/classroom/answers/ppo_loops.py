"""With plain loops, lists, `random` and `.detach()`. Its rollout feeds only the unfinished rows."""

import copy
import random

import torch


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


def my_action_log_probs(logits, tokens):
    rows = torch.arange(len(tokens))
    columns = [logits[:, t].log_softmax(-1)[rows, tokens[:, t + 1]] for t in range(tokens.shape[1] - 1)]
    return torch.stack(columns, dim=1)


def my_token_rewards(scores, log_probs, reference_log_probs, mask, kl_coef):
    rewards = kl_coef * (reference_log_probs - log_probs) * mask
    for i, row in enumerate(mask.tolist()):
        rewards[i, max(t for t, is_action in enumerate(row) if is_action)] += scores[i]
    return rewards


def my_gae(rewards, values, mask, gamma, lam):
    advantages, returns = [], []
    for r, v, m in zip(rewards.tolist(), values.tolist(), mask.tolist(), strict=True):
        a, g = [0.0] * len(r), [0.0] * len(r)
        next_value = next_advantage = 0.0
        for t in reversed(range(len(r))):
            if m[t]:
                a[t] = r[t] + gamma * next_value - v[t] + gamma * lam * next_advantage
                g[t] = a[t] + v[t]
                next_value, next_advantage = v[t], a[t]
        advantages.append(a)
        returns.append(g)
    return torch.tensor(advantages), torch.tensor(returns)


def my_collect(network, reference, task, settings):
    tokens, mask = rollout(network.next_logits, task.prompts(settings.batch_size), task.eos, task.max_new_tokens)
    old = action_log_probs(network(tokens)[0], tokens).detach()
    values = network(tokens)[1].detach()
    theirs = action_log_probs(reference(tokens)[0], tokens).detach()
    rewards = token_rewards(task.score(tokens, mask), old, theirs, mask, settings.kl_coef)
    advantages, returns = gae(rewards, values, mask, settings.gamma, settings.lam)
    chosen = advantages[mask]
    advantages[mask] = (chosen - chosen.mean()) / (chosen.std() + 1e-6)
    return {"tokens": tokens, "mask": mask, "old_log_probs": old, "returns": returns, "advantages": advantages}


def my_ppo_loss(network, batch, settings):
    mask = batch["mask"]
    new = action_log_probs(network(batch["tokens"])[0], batch["tokens"])[mask]
    values = network(batch["tokens"])[1][:, :-1][mask]
    ratio, a = new.exp() / batch["old_log_probs"][mask].exp(), batch["advantages"][mask]
    gain = torch.where(a > 0, ratio.clamp(max=1 + settings.clip), ratio.clamp(min=1 - settings.clip)) * a
    return -gain.mean() + settings.value_coef * ((values - batch["returns"][mask]) ** 2).mean()


def my_train(network, optimizer, task, settings):
    reference = copy.deepcopy(network)
    for _ in range(settings.steps):
        batch = collect(network, reference, task, settings)
        for _ in range(settings.epochs):
            order = list(range(len(batch["tokens"])))
            random.shuffle(order)
            while order:
                rows, order = order[: settings.minibatch_size], order[settings.minibatch_size :]
                ppo_loss(network, {key: value[rows] for key, value in batch.items()}, settings).backward()
                optimizer.step()
                network.zero_grad()
