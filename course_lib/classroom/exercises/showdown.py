"""Lesson 9's exercises."""

import torch

from course_lib.classroom.exercises.checker import Exercise
from course_lib.methods.dpo import dpo_loss
from course_lib.methods.grpo import group_advantages
from course_lib.tasks.walks.frontier import chances_of_best

CHANCES_OF_BEST = Exercise(
    chances_of_best,
    lambda: (torch.randn(3, 4).softmax(1), 3),
    {
        "This is the chance that the best is at most each reward. Take the differences.": (
            lambda chances, n: chances.cumsum(1) ** n
        ),
        "This is the chance that all n draws have that very reward. The others may be lower.": (
            lambda chances, n: chances**n
        ),
        "This keeps the worst of n. Rewards run from the lowest to the highest.": (
            lambda chances, n: chances_of_best(chances.flip(1), n).flip(1)
        ),
    },
    "The best of n is at most r only if every one of them is. cumsum gives that chance for one draw.",
)

DPO_LOSS = Exercise(
    dpo_loss,
    lambda: (torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True), 0.5),
    {
        "This prefers the rejected response.": lambda c, r, coef: dpo_loss(r, c, coef),
        "The coefficient is missing. It turns a log-ratio into a reward.": lambda c, r, coef: dpo_loss(c, r, 1),
        "The reward is the log-ratio times the coefficient, not over it.": lambda c, r, coef: dpo_loss(c, r, 1 / coef),
        "The coefficient belongs inside the sigmoid.": lambda c, r, coef: coef * dpo_loss(c, r, 1),
        "This is the log-probability. The loss is its negative.": lambda c, r, coef: -dpo_loss(c, r, coef),
    },
    "It is lesson 5's Bradley-Terry loss, with kl_coef times each log-ratio as the reward.",
)

GROUP_ADVANTAGES = Exercise(
    group_advantages,
    lambda: (torch.randn(3, 4), bool(torch.randn(()) > 0)),
    {
        "This compares responses to different prompts. Take the mean of each row.": (
            lambda scores, is_scaled: group_advantages(scores.reshape(1, -1), is_scaled).view_as(scores)
        ),
        "This takes the mean down the columns. A group is a row.": (
            lambda scores, is_scaled: group_advantages(scores.T, is_scaled).T
        ),
        "This always divides by the deviation. Do so only if is_scaled.": (
            lambda scores, is_scaled: group_advantages(scores, True)
        ),
        "This never divides by the deviation.": lambda scores, is_scaled: group_advantages(scores, False),
    },
    "Use mean and std along dimension 1, with keepdim=True.",
)
