"""Lesson 11: settings, exercises, and views of a Wordle board, of a position's values and of a transcript."""

import dataclasses
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from html import escape
from typing import Annotated, Any

import torch
from jaxtyping import Bool, Float, Int
from matplotlib.figure import Figure
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from course_lib.classroom import plots
from course_lib.classroom.checker import Exercise
from course_lib.classroom.parameters import LessonConfig
from course_lib.classroom.text import Html, table
from course_lib.classroom.widgets import Explorer, Keypad, Slider
from course_lib.core.chat import shown
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import Precision
from course_lib.methods.cloning import CloningConfig
from course_lib.methods.evaluation import standard_error
from course_lib.methods.grpo import GRPOConfig
from course_lib.methods.ilql import ILQLConfig
from course_lib.policies.adapters import Lora
from course_lib.policies.steering import ILQLPolicy
from course_lib.runtime.config import Config, Positive, Share
from course_lib.tasks.small_models import DENSE_ILQL, WHOLE_BATCHES, TransformerConfig
from course_lib.tasks.wordle.as_text import as_player, learned_q
from course_lib.tasks.wordle.best_play import Games, Player, Solver
from course_lib.tasks.wordle.rules import MAX_GUESSES, colours

ON_TOP = Lora(top_blocks=10)
PAINTS = {"G": plots.GREEN, "Y": plots.ORANGE, ".": plots.GREY}
TILE = "color:black;font-family:monospace;padding:.2em .5em"
QUIET: dict[str, Any] = {"log_every": 50, "eval_every": 10_000}


@dataclass(frozen=True)
class WordleSettings(Config):
    n_words: Annotated[int, Field(ge=4, le=36)] = 24
    n_games: Annotated[int, Field(ge=100)] = 300_000
    shares: tuple[Share, Share, Share] = (0.05, 0.65, 0.3)  # of the expert's, the casual player's and the repeater's
    # Wrong guesses in a game that a filter keeps.
    most_wrong: tuple[Annotated[int, Field(ge=0, le=6)], ...] = (2, 3, 4, 5)
    beta: Positive = 32
    n_judged: Annotated[int, Field(ge=2)] = 4800  # games behind each figure
    cloning: CloningConfig = CloningConfig(steps=800, batch_size=256, lr=1e-2, **WHOLE_BATCHES, **QUIET)
    ilql: ILQLConfig = ILQLConfig(
        steps=1200,
        batch_size=256,
        lr=3e-3,
        trunk_lr=1e-2,
        tau=0.95,
        weight_decay=0,
        cql_scale=0.1,
        **DENSE_ILQL,
        **QUIET,
    )
    online: GRPOConfig = GRPOConfig(
        steps=60,
        batch_size=256,
        lr=2e-3,
        max_new_tokens=1,
        loss_type="dr_grpo",
        kl_coef=0,
        tuning="full",
        minibatch_size=None,
        schedule="cosine",
    )
    transformer: TransformerConfig = TransformerConfig(n_layers=2, n_heads=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if abs(sum(self.shares) - 1) > 1e-6:
            raise WorkbookError(f"shares must add up to 1, and {list(self.shares)} do not.")
        if not self.most_wrong:
            raise WorkbookError("most_wrong needs at least one number, such as [3].")


@dataclass(frozen=True)
class MultiTurnLesson(LessonConfig):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    precision: Precision = "auto"
    n_held_out: Annotated[int, Field(ge=2)] = 128  # questions
    grpo: GRPOConfig = GRPOConfig(
        steps=60,
        batch_size=32,
        lr=8e-4,
        schedule="linear",
        max_new_tokens=6,
        kl_coef=0,
        lora=ON_TOP,
        minibatch_size=None,
    )
    form: CloningConfig = CloningConfig(
        steps=16, batch_size=8, lr=1e-3, tuning="lora", lora=ON_TOP, log_every=1, microbatch_size=None, sort_batches=1
    )
    lab: CloningConfig = CloningConfig(
        steps=30, batch_size=4, lr=1e-3, tuning="lora", lora=ON_TOP, log_every=1, microbatch_size=None, sort_batches=1
    )
    wordle: WordleSettings = WordleSettings()


PROFILES = {
    "smoke": MultiTurnLesson().updated(
        {
            "n_held_out": 2,
            "grpo": {"steps": 1, "batch_size": 2, "group_size": 2, "max_new_tokens": 2, "lora.top_blocks": 1},
            **{part: {"steps": 1, "batch_size": 2, "lora.top_blocks": 1} for part in ("form", "lab")},
            "wordle": {"n_words": 6, "n_games": 200, "most_wrong": (3,), "n_judged": 12},
            **{f"wordle.{part}": {"steps": 2, "batch_size": 8} for part in ("cloning", "ilql", "online")},
        }
    ),
    "laptop": MultiTurnLesson(),
    "full": MultiTurnLesson().updated(
        {
            "model": "Qwen/Qwen2.5-0.5B-Instruct",
            "n_held_out": 1000,
            "grpo": {"steps": 100, "batch_size": 128, "lr": 1e-4, "lora.top_blocks": None},
            "wordle": {"n_words": 36, "n_games": 1_000_000, "cloning.steps": 4000, "ilql.steps": 8000},
        }
    ),
}


def _two_words() -> tuple[str, str]:
    """Of few letters, so that some repeat."""
    return "".join(random.choices("abc", k=7)), "".join(random.choices("abcd", k=7))


def _without_counting(guess: str, secret: str) -> str:
    return "".join("G" if g == s else "Y" if g in secret else "." for g, s in zip(guess, secret, strict=True))


def _greens_not_first(guess: str, secret: str) -> str:
    return "".join(
        "G" if letter == secret[place] else "Y" if guess[:place].count(letter) < secret.count(letter) else "."
        for place, letter in enumerate(guess)
    )


COLOURS = Exercise(
    colours,
    _two_words,
    {
        "A letter of the secret can colour only one letter of the guess. Count them off.": _without_counting,
        "A green letter has the first claim on its letter of the secret, even if it comes later.": _greens_not_first,
        "This colours the secret's letters. It is the guess that is shown.": lambda guess, secret: colours(
            secret, guess
        ),
        "Of two equal letters, the leftmost is the yellow one.": lambda g, s: colours(g[::-1], s[::-1])[::-1],
    },
    "First count the secret's letters that are not matched in place. Then go from left to right, and use them up.",
)


def action_mask(lengths: Int[Tensor, "pieces"], is_agent: Bool[Tensor, "pieces"]) -> Bool[Tensor, "time-1"]:
    return is_agent.repeat_interleave(lengths)[1:]


def _pieces() -> tuple[Int[Tensor, "pieces"], Bool[Tensor, "pieces"]]:
    is_agent = torch.tensor([False] * random.randint(1, 2) + [True, False] * random.randint(1, 3) + [True])
    return torch.randint(1, 5, is_agent.shape), is_agent


ACTION_MASK = Exercise(
    action_mask,
    _pieces,
    {
        "This has an entry for each token. Position t is for token t + 1, so there is one fewer.": (
            lambda lengths, is_agent: is_agent.repeat_interleave(lengths)
        ),
        "This is one position late. Position t says whether token t + 1 is an action.": (
            lambda lengths, is_agent: is_agent.repeat_interleave(lengths)[:-1]
        ),
        "This masks only the prompt, so the environment's later text would be trained on.": (
            lambda lengths, is_agent: action_mask(lengths, is_agent).cumsum(0) > 0
        ),
        "This marks the environment's tokens.": lambda lengths, is_agent: action_mask(lengths, ~is_agent),
    },
    "repeat_interleave gives each token its piece's flag. The first token is no position's action.",
)


class HigherOrLower:
    def reset(self, secret: int) -> str:
        self.secret, self.guesses_left = secret, 3
        return "Guess my number, from 1 to 7."

    def step(self, action: str) -> tuple[str, float, bool]:
        self.guesses_left -= 1
        if not action.strip().isdecimal():
            return "not a number", 0.0, self.guesses_left == 0
        if int(action) == self.secret:
            return "right", 1.0, True
        return "higher" if self.secret > int(action) else "lower", 0.0, self.guesses_left == 0


def _scripted_games() -> tuple[int, list[list[str]]]:
    secret = random.randint(2, 6)
    low, high = str(random.randint(1, secret - 1)), str(random.randint(secret + 1, 7))
    return secret, [[high, low, str(secret)], [low, "four", high, low], [f" {secret}\n"], ["", high, "no", low]]


def _transcripts(make: Callable[[], Any], secret: int, scripts: list[list[str]]) -> str:
    lines = []
    for script in scripts:
        environment = make()
        if not isinstance(environment.reset(secret=secret), str):
            raise TypeError("reset must return the first text.")
        lines.append("A new game")
        for action in script:
            text, reward, is_over = environment.step(action)
            lines.append(f"  step({action!r}) gives {(text, float(reward), bool(is_over))}")
            if is_over:
                break
    return "\n".join(lines)


def _faulty(change: Callable[[Any, str, tuple[str, float, bool]], tuple[str, float, bool]]) -> type:
    class Faulty(HigherOrLower):
        def step(self, action: str) -> tuple[str, float, bool]:
            return change(self, action, super().step(action))

    return Faulty


OTHER_WAY = {"higher": "lower", "lower": "higher"}
ENVIRONMENT = Exercise(
    HigherOrLower,
    _scripted_games,
    {
        '"higher" means that the secret is higher than the guess.': _faulty(
            lambda _, action, out: (OTHER_WAY.get(out[0], out[0]), out[1], out[2])
        ),
        "The episode is also over after the third guess.": _faulty(
            lambda _, action, out: (out[0], out[1], out[1] == 1)
        ),
        "A right guess ends the episode.": _faulty(lambda game, action, out: (out[0], out[1], game.guesses_left == 0)),
        "A model may write spaces or a newline round its number. Strip them.": _faulty(
            lambda game, action, out: out if action == action.strip() else ("not a number", 0, game.guesses_left == 0)
        ),
    },
    "Keep the secret and a count of guesses on self. Try isdecimal before int.",
    call=_transcripts,
)


@dataclasses.dataclass(frozen=True)
class Referee:
    """Measures a player against the data's mean return and the optimum's."""

    solver: Solver
    data_return: float
    n_games: int

    def gap_closed(self, player: Player) -> Float[Tensor, "games"]:
        """An estimate from each game. Their mean is the share of the gap that the player closes."""
        return 1 - self.regrets(player).sum(1) / (self.solver.optimum - self.data_return)

    def regrets(self, player: Player) -> Float[Tensor, "games 6"]:
        return self.solver.play(player, self.n_games, seed=0).regrets

    def table(self, players: Mapping[str, Callable[..., Player]]) -> Html:
        """Each is given a temperature, and returns a player."""
        rows = []
        for name, at in players.items():
            sampled, greedy = (self.gap_closed(at(temperature=one)) for one in (1, 0))
            wrong = -(self.data_return + sampled.mean() * (self.solver.optimum - self.data_return))
            rows.append((name, f"{wrong:.2f}", with_error(sampled), with_error(greedy)))
        return table(["Player", "Wrong guesses", "Gap closed", "Gap closed, if greedy"], rows)

    def regret_table(self, players: Mapping[str, Callable[..., Player]]) -> Html:
        rows = [(name, *(f"{x:.2f}" for x in self.regrets(at()).mean(0))) for name, at in players.items()]
        return table(["Regret, at guess", *map(str, range(1, MAX_GUESSES + 1))], rows)


def with_error(values: Float[Tensor, "n"]) -> str:
    return f"{values.mean():z.3f} ± {standard_error(values):.3f}"


def share_of_mistakes(solver: Solver, games: Iterable[Games], most_wrong: int) -> float:
    """Of the guesses in the games that a filter keeps, those that are not among the best."""
    flags = []
    for some in games:
        for turn in range(MAX_GUESSES):
            kept = (some.returns >= -most_wrong) & (some.guesses[:, turn] >= 0)
            best = solver.expert(solver.positions(some.guesses[kept, :turn], some.secrets[kept]))
            flags.append(best.gather(1, some.guesses[kept, turn, None])[:, 0] == 0)
    return float(torch.cat(flags).float().mean())


def secret_of(solver: Solver, game: int) -> int:
    return random.Random(game).randrange(len(solver.words))


def _so_far(solver: Solver, game: int, pressed: Sequence[int]) -> tuple[list[int], int, bool]:
    """The guesses that count, the secret, and whether the game is over."""
    secret, guesses = secret_of(solver, game), list(pressed[:MAX_GUESSES])
    guesses = guesses[: guesses.index(secret) + 1] if secret in guesses else guesses
    return guesses, secret, secret in guesses or len(guesses) == MAX_GUESSES


def board(solver: Solver, game: int, guesses: Sequence[int]) -> Html:
    """Each row also has its colours in letters, for those who cannot tell them apart."""
    played, secret, is_over = _so_far(solver, game, guesses)
    rows = []
    for turn, guess in enumerate(played, 1):
        word, marks = solver.words[guess], colours(solver.words[guess], solver.words[secret])
        tiles = "".join(
            f'<b style="background:{PAINTS[mark]};{TILE}">{escape(letter)}</b> '
            for letter, mark in zip(word, marks, strict=True)
        )
        left = solver.possible[solver.positions(torch.tensor([played[:turn]]), torch.tensor([secret])).sets].sum()
        rows.append((Html(tiles, word), marks, int(left)))
    title = f"Game {game}: it was {solver.words[secret]}" if is_over else f"Game {game}"
    return table([title, "Colours", "Words still possible"], rows)


class GameExplorer(Explorer):
    """The reader's own game. In a page with no kernel, a script plays it and works out the exact values."""

    def __init__(self, solver: Solver) -> None:
        self.solver, self.game = solver, Slider("game", range(1, 21), 1)
        super().__init__(partial(board, solver), game=self.game, guesses=Keypad("guesses", solver.words))

    def stored(self) -> dict[str, Any]:
        words, games = self.solver.words, self.game.stored_values()
        return {
            "kind": "wordle",
            "slider": self.game.described(games),
            "words": words,
            "colours": [[colours(guess, secret) for secret in words] for guess in words],
            "secrets": [secret_of(self.solver, game) for game in games],
            "maxGuesses": MAX_GUESSES,
            "paints": PAINTS,
        }


def advice(solver: Solver, policy: ILQLPolicy, game: int, guesses: Sequence[int], beta: float) -> list[Html]:
    """The board, and the guesses that the agent would most likely make next."""
    played, secret, is_over = _so_far(solver, game, guesses)
    if is_over:
        return [board(solver, game, guesses)]
    at = solver.positions(torch.tensor([played], dtype=torch.long), torch.tensor([secret]))
    columns = [as_player(solver, policy)(at), learned_q(solver, policy, at), solver.q_at(at)]
    columns.append(as_player(solver, policy, beta)(at))
    rows = [
        (
            solver.words[word],
            "yes" if solver.possible[at.sets[0], word] else "",
            *(f"{c[0, word]:z.2f}" for c in columns),
        )
        for word in columns[-1][0].argsort(descending=True)[:8].tolist()
    ]
    header = ["Guess", "Possible", "Chance in the data", "Learned Q", "Exact Q*", f"Chance at β = {beta:g}"]
    return [board(solver, game, guesses), table(header, rows)]


def plot_openings(solver: Solver, policies: Mapping[str, ILQLPolicy]) -> Figure:
    """Q of each first guess. The repeater's are shaded."""
    start = solver.positions(torch.zeros(1, 0, dtype=torch.long), torch.tensor([0]))
    exact, order = solver.q_at(start)[0].sort(descending=True, stable=True)
    figure, (ax,) = plots.panels(1, width=9.0, height=3.6)
    n_good = int((solver.repeater(start) > 0).sum())
    ax.axvspan(-0.5, n_good - 0.5, color=plots.GREY, alpha=0.15, label="the repeater's openings")
    ax.plot(exact, marker=".", label="exact Q*", **plots.EXACT)
    for name, policy in policies.items():
        ax.plot(learned_q(solver, policy, start)[0, order], "o", markersize=4, label=name)
    ax.set_xticks(range(len(order)), [solver.words[word] for word in order], rotation=90)
    ax.set(ylabel="Q: minus the wrong guesses to come", xlim=(-0.5, len(order) - 0.5))
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def transcripts(model: LanguageModel, columns: Mapping[str, Episodes], rows: Sequence[int]) -> Html:
    """Exactly as the model reads them, with its actions in blue. Each column is of one policy."""
    paint = partial(re.sub, "(?s)⟦(.*?)⟧", r'<span style="background:rgba(86,180,233,0.45)">\1</span>')
    cells = [
        [
            Html(f'<pre style="white-space:pre-wrap">{paint(escape(text))}</pre>Reward: {reward:g}', text)
            for text, reward in zip(
                shown(model, one[list(rows)], len(rows)), one.returns[list(rows)].tolist(), strict=True
            )
        ]
        for one in columns.values()
    ]
    return table(list(columns), zip(*cells, strict=True))
