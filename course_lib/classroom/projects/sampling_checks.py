"""The stages with which PPO and GRPO begin: sampling episodes, and the log-probabilities of their actions."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from course_lib.classroom.checker import Function
from course_lib.classroom.projects.given import Mask, NextLogits, TokenIds
from course_lib.classroom.projects.ppo_solution import action_log_probs, rollout
from course_lib.classroom.projects.probes import (
    F,
    ProjectStage,
    T,
    agrees_at_random,
    called,
    expect,
    probe,
    require,
    two,
)

EOS = 7


def _certain_of(next_tokens: Tensor) -> Tensor:
    return one_hot(next_tokens % 10, 10).float().log() + 3


def _counting(tokens: TokenIds) -> Tensor:
    return _certain_of(tokens[:, -1] + 1)


def _rollout_probes(attempt: Function) -> None:
    def sampled(model: NextLogits, prompts: list[list[int]], limit: int) -> tuple[TokenIds, Mask]:
        tokens, mask = two(called(attempt, model, prompts, EOS, limit), "the tokens, and the mask")
        require(tokens.ndim == mask.ndim == 2, "The tokens and the mask each need the axes [batch, time].")
        require(tokens.dtype == torch.long, f"The tokens must be of type torch.long, not {tokens.dtype}.")
        require(mask.dtype == torch.bool, f"The mask must be of type torch.bool, not {mask.dtype}.")
        return tokens, mask

    with probe("4,000 episodes of a model whose three tokens have the probabilities 0.7, 0.2 and 0.1"):
        chances = torch.tensor([0.7, 0.2, 0.1])
        tokens, _ = sampled(lambda tokens: chances.log().expand(len(tokens), -1) + 3, [[0]] * 4000, 2)
        require(len(tokens[:, -1].unique()) > 1, "The episodes are all the same. Sample each, and never just the best.")
        message = "The tokens' frequencies are wrong. Take the softmax of the logits, once, and sample from it."
        expect(tokens[:, -1].bincount(minlength=3) / 4000, chances, message, tolerance=0.03)
    with probe("a model that counts upward from a prompt of one token, for three new tokens"):
        tokens, mask = sampled(_counting, [[0], [2]], 3)
        wanted = torch.tensor([[0, 1, 2, 3, 4], [2, 3, 4, 5, 6]])
        known: dict[str, Any] = {
            "The tokens must include the prompt.": wanted[:, 1:4],
            "This writes one token too few. `max_new_tokens` does not count the prompt.": wanted[:, :3],
            "This writes one token too many.": wanted,
        }
        expect(tokens, wanted[:, :4], "Give the model exactly the tokens so far, with no unfilled columns.", known)
        known = {"The mask has one column fewer than the tokens: position t is for token t + 1.": [[F, T, T, T]] * 2}
        expect(mask, [[T, T, T]] * 2, "Every new token is an action, so its position in the mask is true.", known)
    with probe("a prompt of three tokens"):
        tokens, mask = sampled(_counting, [[0, 1, 2]], 2)
        known = {"The mask has no columns for the prompt. It needs one for each token but the first.": [[T, T]]}
        expect(mask, [[F, F, T, T]], "The prompt's tokens are no actions: the policy did not choose them.", known)
    with probe("a model that repeats the first token of its prompt"):
        tokens, _ = sampled(lambda tokens: _certain_of(tokens[:, 0]), [[5, 1]], 2)
        expect(tokens, [[5, 1, 5, 5]], "The model must be given the whole text so far, and not only the last token.")
    with probe(f"a padded batch: the model counts upward from 6 and from 3, and {EOS} is EOS"):
        tokens, mask = sampled(_counting, [[6], [3]], 5)
        require(tokens.shape[1] >= 5, "This stops when the first episode ends. The others must go on.")
        missing = (0, 6 - tokens.shape[1])  # it may stop once all have ended
        wanted = torch.tensor([[6, 7, 7, 7, 7, 7], [3, 4, 5, 6, 7, 7]])
        expect(pad(tokens, missing, value=EOS), wanted, "After its EOS an episode is over. Pad it with `eos`.")
        known = {"The EOS is an action too. If it is masked, the policy never learns when to stop.": wanted[:, 1:] != 7}
        wanted = torch.tensor([[T, F, F, F, F], [T, T, T, T, F]])
        expect(pad(mask, missing), wanted, "The padding after an EOS is no action. Mask it.", known)
    with probe("a prompt that begins with EOS, as many models' prompts do, and one that ends with it"):
        _, mask = sampled(_counting, [[EOS, 1], [1, EOS]], 2)
        require(mask.tolist() == [[F, T, T]] * 2, "An EOS in the prompt ends nothing. Only a sampled one does.")


ROLLOUT = ProjectStage(
    rollout,
    _rollout_probes,
    "Keep a flag for each row that says whether it is still going. At each step, that flag is the mask's next column. "
    "torch.multinomial samples from rows of probabilities.",
)


def _log_prob_probes(attempt: Function) -> None:
    tokens = torch.tensor([[0, 1, 2]])
    with probe("a model whose four logits are all 3, so that each token has the probability 1/4"):
        known = {
            "These are logits. Normalise them with log_softmax.": [[3.0] * 2],
            "These are probabilities. Return their logarithms.": [[0.25] * 2],
            "The sign is wrong: a log-probability is never positive.": [[math.log(4)] * 2],
            "The first token has no log-probability, so there is one column fewer than tokens.": [[-math.log(4)] * 3],
            "Return one for each position, and not their sum.": [-2 * math.log(4)],
        }
        got = called(attempt, torch.full((1, 3, 4), 3.0), tokens)
        expect(got, [[-math.log(4)] * 2], "Take log_softmax over the vocabulary, which is the last axis.", known)
    with probe("a model that is nearly sure of each next token"):
        got = called(attempt, 20.0 * one_hot(tokens + 1, 4), tokens)
        expect(got, [[0.0, 0.0]], "This is off by one position. The logits at position t are for token t + 1.")
    with probe("a token whose logit is 200 below the others'"):
        got = called(attempt, -200.0 * one_hot(tokens + 1, 4), tokens)
        message = "Its probability rounds to 0. Use log_softmax, and not softmax followed by log."
        expect(got, [[-200 - math.log(3)] * 2], message)
    with probe("other tokens whose logits are −∞, as those of illegal moves are"):
        got = called(attempt, one_hot(tokens + 1, 4).float().log(), tokens)
        expect(got, [[0.0, 0.0]], "0 times −∞ is NaN. Pick the action's entry with gather, and not with a product.")
    with probe("logits that need a gradient"):
        got = called(attempt, torch.zeros(1, 3, 4, requires_grad=True), tokens)
        require(got.requires_grad, "No gradient can flow back through this, so the policy could never learn.")
    agrees_at_random(
        attempt, action_log_probs, lambda: (torch.randn(3, 5, 6, requires_grad=True), torch.randint(6, (3, 5)))
    )


LOG_PROBS = ProjectStage(
    action_log_probs,
    _log_prob_probes,
    "Drop the last position of the logits and the first of the tokens. Then use log_softmax and gather.",
)
