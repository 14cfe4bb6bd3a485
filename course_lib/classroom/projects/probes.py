"""Checking a project's stages by their results alone. A message states what is known, and asks about the rest."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from course_lib.classroom.checker import SECONDS, Checked, Exercise, Function, Mistake, one_of
from course_lib.classroom.projects.given import Batch, Mask, NextLogits, Task, TokenIds
from course_lib.classroom.projects.ppo_solution import action_log_probs, rollout
from course_lib.classroom.watching import time_limit
from course_lib.core.seeding import seeded
from course_lib.runtime.config import Config
from course_lib.tasks.walks.graph import Graph, random_graph

Edits = Mapping[str, tuple[str, str]]  # for each message, a piece of a solution and what replaces it
PASS_MARK = 0.95
EXAM_GRAPH = random_graph(18)  # of the last check, whatever the notebook's seed
MAX_UPDATES = 200  # more than any probe of a loop asks for
EOS = 7  # in the probes of a rollout
LOSS_HINT = "Work out both terms at every position, add them, and end with `[mask].mean()`."
LOOP_HINT = "Nest three loops: steps, epochs, minibatches. `torch.randperm(n).split(size)` gives each minibatch's rows."


def formula(solution: Function, case_for: Function, mistakes: Edits, hint: str, **options: Any) -> Exercise:
    """Return a stage whose result follows from its arguments, which `case_for` draws, given a random mask.

    Each known mistake is the solution with one edit, and is named only if the learner's function acts just like it.
    """

    def edited(old: str, new: str) -> Function:
        names = dict(inspect.unwrap(solution).__globals__)
        exec(inspect.getsource(solution).replace(old, new), names)
        return names[solution.__name__]

    programs = {message: edited(*edit) for message, edit in mistakes.items()}
    options.setdefault("call", result_of)
    return Exercise(solution, lambda: case_for(random_mask()), programs, hint, **options)


@dataclass(frozen=True)
class Procedure(Checked):
    """A stage that samples or trains. Its `probes` raise a `Mistake` at the first wrong outcome."""

    solution: Function
    probes: Callable[[Function], None]
    hint: str
    exam: Callable[[Function, Graph], float] | None = None  # trains with a loop, and returns the exact score
    seconds = 30 * SECONDS  # for the exam

    def examine(self, attempt: Function) -> str:
        with seeded(0), time_limit(SECONDS):
            self.probes(attempt)
        if self.exam is None:
            return "It passes every probe."
        with seeded(0), probe("training on the walks, after the simpler probes had passed"):
            score = self.exam(attempt, EXAM_GRAPH)
            require(score >= PASS_MARK, f"Its exact score is {score:.3f}, and {PASS_MARK} is needed.")
        return f"It passes every probe, and on the walks its exact score is {score:.3f}."


@contextmanager
def probe(description: str) -> Iterator[None]:
    """Report whatever goes wrong inside the block with its description."""
    try:
        yield
    except Mistake as mistake:
        raise Mistake(f"{mistake}\nThe probe: {description}.") from None
    except Exception as error:
        error.add_note(f"The probe: {description}.")
        raise


def require(condition: Any, message: str) -> None:
    if not condition:
        raise Mistake(message)


def is_close(got: Tensor, wanted: Any, tolerance: float = 1e-3) -> bool:
    wanted = torch.as_tensor(wanted)
    return got.shape == wanted.shape and torch.allclose(got.double(), wanted.double(), 1e-4, tolerance)


def expect(got: Tensor, wanted: Any, message: str, known: Any = None, tolerance: float = 1e-3) -> None:
    """Raise a `Mistake` unless they agree. `known` has the results of particular mistakes, under their messages."""
    if is_close(got, wanted, tolerance):
        return
    wanted = torch.as_tensor(wanted)
    named = next((said for said, result in (known or {}).items() if is_close(got, result, tolerance)), message)
    is_told = got.shape != wanted.shape or got.numel() <= 16
    raise Mistake(named + f" It gives {_shown(got)}, and should give {_shown(wanted)}." * is_told)


def called(attempt: Function, *arguments: Any) -> Any:
    """Return the attempt's result, once the tensors that it was given, alone or in a dict, are found unchanged."""
    values = [one for value in arguments for one in (value.values() if isinstance(value, dict) else [value])]
    before = [(value, value.detach().clone()) for value in values if isinstance(value, Tensor)]
    result = attempt(*arguments)
    require(all(torch.equal(*pair) for pair in before), "This changes an argument in place. Its caller still needs it.")
    return result


def result_of(attempt: Function, *arguments: Any) -> Tensor:
    """Return the attempt's result, which must be a tensor, or several of one shape."""
    result = called(attempt, *arguments)
    require(result is not None, "It returns None. Is `return` missing?")
    result = torch.stack(result) if isinstance(result, tuple | list) else result
    require(isinstance(result, Tensor), f"It should return a tensor, and returns a {type(result).__name__}.")
    return result


def random_mask() -> Mask:
    """Return a mask with prompts and responses of several lengths. Many are small enough to work through by hand."""
    n_rows, width = one_of((1, 2), (1, 3), (2, 4), (4, 6))
    first, positions = torch.randint(width // 2 + 1, (n_rows, 1)), torch.arange(width)
    return (positions >= first) & (positions <= first + torch.randint(width, (n_rows, 1)))


def numbers(mask: Mask, more: int = 0) -> Tensor:
    """Return small whole numbers in the shape of `mask`, with `more` columns."""
    return torch.randint(-4, 5, (len(mask), mask.shape[1] + more)).float()


def grads_of(train: Function, network: nn.Module, lr: float, *arguments: Any) -> list[Tensor]:
    """Train `network` with SGD. Return the gradient of each update."""
    weights, grads = list(network.parameters()), list[Tensor]()

    def record(*_: object) -> None:
        grads.append(torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights]))
        require(len(grads) <= MAX_UPDATES, "This goes on and on. Stop at the limit, which is `settings.steps` steps.")

    optimizer = torch.optim.SGD(weights, lr)
    optimizer.register_step_post_hook(record)
    called(train, network, optimizer, *arguments)
    return grads


def require_fresh(grads: list[Tensor], count: int) -> None:
    """Check `count` updates that were made on the same episodes, at a learning rate of 0."""
    require(len(grads) == count, f"The optimiser that you are given makes {len(grads)} updates, and not {count}.")
    first, *_, last = grads
    require(first.any(), "The optimiser gets no gradient. The order is `zero_grad`, `backward`, `step`.")
    require(not is_close(last, count * first), "Gradients pile up between updates. Call `optimizer.zero_grad()`.")
    require(is_close(last, first), "The gradient changes. Is it the same batch, and do its rows belong together?")


def _shown(values: Tensor) -> Any:
    if values.numel() > 16:
        return f"a tensor of the shape {tuple(values.shape)}"
    return (values.double().round(decimals=3) + 0.0 if values.is_floating_point() else values).tolist()


def _counting(tokens: TokenIds) -> Tensor:
    """Return logits that are certain of the number after the last one."""
    return torch.eye(10)[(tokens[:, -1] + 1) % 10].log() + 3


def _sampled(attempt: Function, model: NextLogits, prompts: list[list[int]], limit: int) -> tuple[TokenIds, Mask]:
    def next_logits(tokens: TokenIds) -> Tensor:
        is_within = tokens.shape[1] <= len(prompts[0]) + limit
        require(is_within, "This goes on past the limit, `max_new_tokens`. An episode may never sample `eos`.")
        return model(tokens)

    result = called(attempt, next_logits, torch.tensor(prompts), EOS, limit)
    types = [getattr(one, "dtype", None) for one in result] if isinstance(result, tuple | list) else []
    require(types == [torch.long, torch.bool], "Return two tensors: tokens of torch.long, and a mask of torch.bool.")
    return result


def _rollout_probes(attempt: Function) -> None:
    certain: dict[str, tuple[NextLogits, list[list[int]], int]] = {
        "a model that counts on from the prompt 0 1, for a `max_new_tokens` of 3": (_counting, [[0, 1]], 3),
        "a model that needs the whole text, and writes its first token + 1": (lambda x: _counting(x[:, :1]), [[4]], 2),
        "counting from 6 and 3, where 7 is EOS: it is an action, and padding follows": (_counting, [[6], [3]], 5),
        "counting from the prompts 7 1 and 1 7: an EOS in a prompt ends nothing": (_counting, [[EOS, 1], [1, EOS]], 2),
    }
    for description, case in certain.items():
        with probe(description):
            (tokens, mask), (all_tokens, all_mask) = (_sampled(one, *case) for one in (attempt, rollout))
            width = max(tokens.shape[-1] - 1, int(all_mask.nonzero()[:, 1].max()) + 1)  # it may stop early
            expect(tokens, all_tokens[:, : width + 1], "The tokens are wrong.")
            expect(mask, all_mask[:, :width], "The mask is wrong. Position t is true if token t + 1 is an action.")
    with probe("4,000 episodes of a model whose three tokens have the probabilities 0.7, 0.2 and 0.1"):
        chances = torch.tensor([0.7, 0.2, 0.1])
        tokens, _ = _sampled(attempt, lambda tokens: chances.log().expand(len(tokens), -1) + 3, [[0]] * 4000, 2)
        message = "The tokens' frequencies are wrong. Sample each from the softmax of the logits, just as they are."
        expect(tokens[:, -1].bincount(minlength=3) / 4000, chances, message, tolerance=0.03)


ROLLOUT = Procedure(
    rollout,
    _rollout_probes,
    "Keep a flag for each row that says whether it is still going. At each step, that flag is the mask's next column. "
    "torch.multinomial samples from rows of probabilities.",
)


def _log_prob_case(mask: Mask, scale: float = 1) -> tuple[Tensor, TokenIds]:
    logits = scale * torch.randn(*mask.shape, 4) + torch.tensor([0, 0, 0, one_of(0, -torch.inf)])
    return logits.requires_grad_(), torch.randint(3, mask.shape)


LOG_PROBS = formula(
    action_log_probs,
    _log_prob_case,
    {
        "These are logits. Normalise them with log_softmax.": (".log_softmax(-1)", ""),
        "These are probabilities. Return their logarithms.": ("log_softmax", "softmax"),
        "The sign is wrong: a log-probability is never positive.": ("return ", "return -"),
        "The logits are one position late. Those at t are for token t + 1.": ("logits[:, :-1]", "logits[:, 1:]"),
        "This scores token t at position t, whose action is token t + 1.": ("[:, 1:, None]", "[:, :-1, None]"),
        "Taking log of a softmax fails at a probability of 0. Use log_softmax.": ("log_softmax(-1", "softmax(-1).log("),
        "This is NaN where a logit is −∞. Pick the action's with gather.": ("0]", "0] + 0 * logits[:, 1:].sum(2)"),
    },
    "Drop the last position of the logits and the first of the tokens. Then use log_softmax and gather.",
    make_extreme_case=lambda: _log_prob_case(random_mask(), scale=100),
)


class Bigrams(nn.Module):
    """A network whose logits and V, if it has one, depend only on the last token."""

    def __init__(self, logits: Float[Tensor, "vocab vocab"], values: Float[Tensor, "vocab"] | None = None) -> None:
        super().__init__()
        self.logits, self.values = nn.Parameter(logits), None if values is None else nn.Parameter(values)

    def forward(self, tokens: TokenIds) -> Any:
        return self.logits[tokens] if self.values is None else (self.logits[tokens], self.values[tokens])

    def next_logits(self, tokens: TokenIds) -> Float[Tensor, "batch vocab"]:
        return self.logits[tokens[:, -1]]

    def extra_repr(self) -> str:
        return ", ".join(f"{name} after each token: {weights.data}" for name, weights in self.named_parameters())

    def log_probs(self, tokens: TokenIds) -> Tensor:
        return action_log_probs(self.logits.detach()[tokens], tokens)


def two_networks(has_critic: bool) -> list[Bigrams]:
    """Return a policy, and a reference that likes token 4, which the policy never samples."""
    tables = (torch.randn(5, 5) / 2 + torch.tensor([0, 0, 0, 0, bias]) for bias in (-30, 2))
    return [Bigrams(logits, torch.randn(5) if has_critic else None) for logits in tables]


def by_prompt_and_length(tokens: TokenIds, mask: Mask) -> Float[Tensor, "batch"]:
    return 10.0 * tokens[:, 0] + 3 * mask.sum(1)


def collected(attempt: Function, networks: list[Bigrams], reward: Function, settings: Config, key: str) -> Batch:
    """Return the attempt's 48 episodes, once their sampling and their old log-probabilities are found right."""
    task = Task(torch.randint(4, (50, 3)), reward, eos=3, max_new_tokens=4)
    batch = attempt(*networks, task, settings)
    require(isinstance(batch, dict), "Return a dict of tensors.")
    for name in ("tokens", "mask", "old_log_probs", "advantages", key):
        require(isinstance(batch.get(name), Tensor), f"The batch has no tensor under {name!r}.")
        require(not batch[name].requires_grad, f"{name!r} carries a gradient. Detach it, or use torch.no_grad().")
        wanted = (48, batch["tokens"].shape[-1] - (name != "tokens"))
        require(batch[name].shape == wanted, f"{name!r} has the shape {tuple(batch[name].shape)}, and not {wanted}.")
    tokens, mask = batch["tokens"], batch["mask"]
    require(mask.dtype == torch.bool, f"The mask must be of type torch.bool, not {mask.dtype}.")
    require(not (tokens == 4).any(), "`network` cannot have written these episodes. Are they the reference's?")
    stops_at_eos = not (mask & (tokens[:, :-1] == task.eos))[:, 3:].any()
    is_ours = stops_at_eos and mask.sum(1).max() == task.max_new_tokens
    require(is_ours, "The episodes do not end by the task's own `eos` and `max_new_tokens`.")
    own, others = (network.log_probs(tokens)[mask] for network in networks)
    known = {"'old_log_probs' are the reference's. They must be those of the network that sampled.": others}
    expect(batch["old_log_probs"][mask], own, "'old_log_probs' are not the network's log-probabilities.", known)
    require(batch["advantages"].isfinite().all(), "An advantage is NaN. Is a deviation of 0 divided by?")
    require(not batch["advantages"][~mask].any(), "There are advantages on the prompt or the padding. Mask them.")
    return batch


def random_batch(mask: Mask, key: str) -> Batch:
    batch = {"tokens": torch.randint(2, (len(mask), mask.shape[1] + 1)), "mask": mask}
    batch |= {name: numbers(mask) / 8 - 0.75 for name in ("old_log_probs", key)}
    return batch | {"advantages": numbers(mask) * mask}


CLIPPING_MISTAKES = {
    "This is the objective. The loss is its negative.": ("-torch.minimum", "torch.minimum"),
    "This uses the log of the ratio as the ratio. Take its `exp`.": ('"]).exp()', '"])'),
    "The ratio is upside down. It is new over old.": ('"]).exp()', '"]).neg().exp()'),
    "The ratio is always 1. Use the batch's old log-probabilities.": ('- batch["old_log_probs"]', "- log_probs"),
    "This takes the larger objective. Take the minimum, and then negate it.": ("minimum", "maximum"),
    "Nothing is clipped.": (".clamp(1 - settings.clip, 1 + settings.clip)", ""),
    "A move the wrong way is clipped too. Take the minimum with the plain term.": ("(ratio *", "(clipped *"),
    "The mean takes in the prompt and the padding. Mask them.": ('[batch["mask"]]', ""),
    "The mean's count takes in the prompt and the padding.": ('[batch["mask"]]', '.mul(batch["mask"])'),
    "This averages each episode first.": ('[batch["mask"]]', '.mul(batch["mask"]).sum(1).div(batch["mask"].sum(1))'),
    "This sums over the actions. Take their mean.": (".mean()", ".sum()"),
}


def loop_probes(attempt: Function, ten: Config, many: Config, has_critic: bool = False) -> None:
    """Check a loop on episodes of one action. The settings `ten` make a batch of 10, and `many` one of 64."""

    def trained(vocab: int, lr: float, settings: Config, **changes: Any) -> tuple[list[Tensor], float]:
        """Return each update's gradient, and the chance of token 1 after token 1. A token earns its own number."""
        network = Bigrams(torch.zeros(vocab, vocab), torch.zeros(vocab) if has_critic else None)
        task = Task(torch.arange(1, vocab)[:, None], lambda tokens, _: tokens[:, 1] / (vocab - 1), 0, max_new_tokens=1)
        grads = grads_of(attempt, network, lr, task, settings.updated({"minibatch_size": 64, "kl_coef": 0} | changes))
        return grads, float(network.logits.detach().softmax(1)[1, 1])

    with probe("one step of three epochs, each of one minibatch, at a learning rate of 0"):
        require_fresh(trained(40, 0.0, ten, steps=1, epochs=3)[0], 3)
    with probe("three steps of two epochs, over 10 episodes in minibatches of 4, 4 and 2, at a learning rate of 0"):
        grads, _ = trained(40, 0.0, ten, steps=3, epochs=2, minibatch_size=4)
        require(len(grads) == 18, f"It makes {len(grads)} updates, and not 18. Is the last, smaller minibatch kept?")
        by_epoch = torch.stack(grads).view(3, 2, 3, -1)
        first, second = (torch.tensor([4.0, 4.0, 2.0]) @ by_epoch).unbind(1)  # the gradients of whole epochs
        require(not is_close(grads[0], grads[1]), "The updates of an epoch are alike. Each should read one minibatch.")
        require(is_close(first, second), "A step's epochs differ. Each should use every episode exactly once.")
        require(not is_close(first[0], first[1]), "Two steps train on the same episodes. Collect anew in each.")
        is_repeated = is_close(by_epoch[:, 0], by_epoch[:, 1])
        require(not is_repeated, "A step's epochs have the same minibatches. Shuffle anew for each.")
    with probe("60 updates on one batch of a bandit, whose better action starts with a probability of 0.5"):
        _, chance = trained(2, 0.1, many, steps=1, epochs=60)
        found = f"The better action should rise until the clip stops it near 0.6, and it ends at {chance:.2f}."
        require(chance < 0.7, f"{found} Are the old log-probabilities computed again?")
        require(chance > 0.58, f"{found} Do the updates go down the loss?")
    with probe("the same bandit for 60 steps, with a KL coefficient of 1"):
        _, chance = trained(2, 0.3, many, steps=60, epochs=1, kl_coef=1)
        found = f"The KL penalty should hold the better action near 0.7, and it ends at {chance:.2f}."
        require(0.6 < chance < 0.85, f"{found} Is the reference a deep copy of the network, made once?")
