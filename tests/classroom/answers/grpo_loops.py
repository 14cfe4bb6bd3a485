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


def my_group_advantages(scores, group_size, scale):
    result = []
    for first in range(0, len(scores), group_size):
        group = scores[first : first + group_size]
        centred = group - group.mean()
        result.append(centred / (group.std() + 1e-4) if scale else centred)
    return torch.cat(result)


def my_kl_term(log_probs, reference_log_probs, old_log_probs):
    u = torch.exp(reference_log_probs - log_probs)
    return torch.exp(log_probs - old_log_probs) * (u - 1 - torch.log(u))


def my_collect(network, reference, task, settings):
    prompts = torch.stack([row for row in task.prompts(settings.n_prompts) for _ in range(settings.group_size)])
    tokens, mask = rollout(network.next_logits, prompts, task.eos, task.max_new_tokens)
    advantages = group_advantages(task.score(tokens, mask), settings.group_size, settings.scale)
    return {
        "tokens": tokens,
        "mask": mask,
        "old_log_probs": action_log_probs(network(tokens), tokens).detach(),
        "reference_log_probs": action_log_probs(reference(tokens), tokens).detach(),
        "advantages": advantages[:, None] * mask,
    }


def my_grpo_loss(network, batch, settings):
    tokens, mask, old = batch["tokens"], batch["mask"], batch["old_log_probs"]
    ratio, a = (action_log_probs(network(tokens), tokens) - old).exp()[mask], batch["advantages"][mask]
    gain = torch.where(a > 0, ratio.clamp(max=1 + settings.clip), ratio.clamp(min=1 - settings.clip)) * a
    kl = kl_term(action_log_probs(network(tokens), tokens), batch["reference_log_probs"], old)
    return -gain.mean() + settings.kl_coef * kl[mask].mean()


def my_train(network, optimizer, task, settings):
    reference = copy.deepcopy(network)
    for _ in range(settings.steps):
        batch = collect(network, reference, task, settings)
        for _ in range(settings.epochs):
            order = list(range(len(batch["tokens"])))
            random.shuffle(order)
            while order:
                rows, order = order[: settings.minibatch_size], order[settings.minibatch_size :]
                grpo_loss(network, {key: value[rows] for key, value in batch.items()}, settings).backward()
                optimizer.step()
                network.zero_grad()
