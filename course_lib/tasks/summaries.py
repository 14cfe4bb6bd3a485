"""Summaries of posts: real ones in the TL;DR format, made-up ones with a true score, and ROUGE as a gold judge."""

import math
import random
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rouge_score.rouge_scorer import RougeScorer

from course_lib.core.episodes import Episodes, Pairs, build_episodes, shorten
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.data.cells import has_all
from course_lib.data.tables import read_table

CUE = "TL;DR:"
SUMMARY_COLUMNS = ("label", "summary", "completion")  # each is in use
HELD_OUT_SHARE = 0.15

Posts = list[tuple[str, ...]]  # each is a prompt, and its one or two responses


@dataclass(frozen=True)
class Split:
    training: Posts
    held_out: Posts
    dropped: int = 0  # rows with an empty cell

    def sampled(self, n_training: int, n_held_out: int, seed: int) -> "Split":
        """Return at most so many rows of each side, in a random order, since tables are often sorted."""
        training = random.Random(seed).sample(self.training, min(n_training, len(self.training)))
        held_out = random.Random(seed).sample(self.held_out, min(n_held_out, len(self.held_out)))
        return Split(training, held_out, self.dropped)


def read_posts(source: Any, strip_prompts: bool = True) -> Split:
    table = read_table(source)
    summary = next((name for name in SUMMARY_COLUMNS if has_all(table.column_names, [name])), SUMMARY_COLUMNS[0])
    return _read(table, ["prompt", summary], strip_prompts, "data")


def read_comparisons(source: Any, strip_prompts: bool = True) -> Split:
    return _read(read_table(source), ["prompt", "chosen", "rejected"], strip_prompts, "comparisons")


def _read(table: Any, columns: list[str], strip_prompts: bool, name: str) -> Split:
    """Split the rows by a `split` column, or else by a post's own text, so that it is on one side in every table."""
    try:
        cells = read_table(table, columns).to_dict().values()
    except WorkbookError as error:
        raise WorkbookError(f"{name} needs the columns {', '.join(columns)}. {error}") from error
    marks = read_table(table, ["split"])["split"][:] if has_all(table.column_names, ["split"]) else [None] * len(table)
    training: Posts = []
    held_out: Posts = []
    for mark, prompt, *responses in zip(marks, *cells, strict=True):
        if not all(isinstance(text, str) and text.strip() for text in (prompt, *responses)):
            continue
        if all(text.lstrip().startswith(CUE) for text in responses):  # some tables put the cue on the summary
            responses = [text.lstrip().removeprefix(CUE) for text in responses]
            prompt = prompt if prompt.rstrip().endswith(CUE) else f"{prompt.rstrip()}\n{CUE}"
        by_chance = zlib.crc32(" ".join(prompt.split()).encode(errors="replace")) / 2**32 < HELD_OUT_SHARE
        is_held_out = by_chance if mark is None else str(mark).strip().lower() != "train"
        (held_out if is_held_out else training).append((prompt.strip() if strip_prompts else prompt, *responses))
    if len(training) < 2 or len(held_out) < 2:
        raise WorkbookError(
            f"{name} has {len(training)} usable rows to train on and {len(held_out)} to hold out, and needs two of "
            "each. Give more rows, or a column `split` that says train or test."
        )
    return Split(training, held_out, len(table) - len(training) - len(held_out))


def fitted_prompts(model: LanguageModel, rows: Posts, max_tokens: int) -> list[str]:
    """Return each row's prompt. A long one loses its middle, and keeps its title and its cue."""
    prompts = [row[0] for row in rows]
    pairs = zip(prompts, model.encode(prompts), strict=True)
    return [text if len(ids) <= max_tokens else model.decode([shorten(ids, max_tokens)])[0] for text, ids in pairs]


def response_episodes(model: LanguageModel, rows: Posts, limits: Sequence[int], column: int = 1) -> Episodes:
    """Return the rows as episodes. `limits` are the most tokens of a prompt, and of a response with its EOS."""
    prompts = fitted_prompts(model, rows, limits[0])
    # A word's token carries the space before it, so that space belongs to the response.
    texts = [("" if row[0][-1].isspace() else " ") + row[column].strip() for row in rows]
    responses = [[*tokens, model.eos_id][: limits[1]] for tokens in model.encode(texts)]
    return build_episodes(model.encode_prompts(prompts), responses, model.eos_id)


def comparison_pairs(model: LanguageModel, rows: Posts, limits: Sequence[int]) -> Pairs:
    """Return rows of a prompt, a chosen and a rejected response as pairs of episodes, within `limits`."""
    return Pairs(response_episodes(model, rows, limits, 1), response_episodes(model, rows, limits, 2))


FACTS = {
    "who": "sister brother mother father uncle aunt cousin friend boss teacher daughter son",
    "thing": "phone laptop wallet watch camera bike jacket ring guitar bag hat book",
    "place": "station park beach gym library airport museum hotel market cinema pool zoo",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "colour": "red blue green black white yellow pink purple brown silver",
}
FACT_WORDS = set(" ".join(FACTS.values()).lower().split())

OPENINGS = ("Help!", "Hi all.", "Long story.", "Bad news.", "Quick one.", "Ugh.")
EVENTS = ("My {who} lost a {thing}.", "A {thing} of my {who}'s is gone.", "My {who} can't find a {thing}.")
DETAILS = {
    "place": ("We were at the {}.", "It happened at the {}.", "We had gone to the {}."),
    "day": ("That was on {}.", "It was last {}.", "This was {} night."),
    "colour": ("It is {}.", "It's a {} one.", "The colour is {}."),
}
ASIDES = ("Nobody saw it.", "We looked for hours.", "It rained too.", "I feel awful.", "What now?", "It was a gift.")
CLAUSES = {"place": "at the {}", "day": "on {}", "colour": "a {} one"}
WAFFLE = ("so annoying", "please help", "any ideas", "long story", "thanks")


def draw_facts(rng: random.Random) -> dict[str, str]:
    return {kind: rng.choice(words.split()) for kind, words in FACTS.items()}


def write_post(facts: dict[str, str], rng: random.Random) -> str:
    rest = [rng.choice(forms).format(facts[kind]) for kind, forms in DETAILS.items()] + [rng.choice(ASIDES)]
    rng.shuffle(rest)
    return " ".join(["POST:", rng.choice(OPENINGS), rng.choice(EVENTS).format(**facts), *rest]) + "\nTL;DR:"


def write_summary(facts: dict[str, str], rng: random.Random) -> str:
    """Return a hurried summary, which leaves out half of the details, gets one in twenty wrong, and may waffle."""
    wrong = draw_facts(rng)
    told = {kind: wrong[kind] if rng.random() < 0.05 else word for kind, word in facts.items()}
    who = f"my {told['who']}" if rng.random() < 0.7 else "someone"
    thing = f"a {told['thing']}" if rng.random() < 0.7 else "something"
    clauses = [form.format(told[kind]) for kind, form in CLAUSES.items() if rng.random() < 0.5]
    clauses += [phrase for phrase in WAFFLE if rng.random() < 0.12]
    rng.shuffle(clauses)
    return ", ".join([f"{who} lost {thing}", *clauses]) + "."


def count_details(post: str, summary: str) -> tuple[int, int, int]:
    """Return a summary's numbers of distinct details, of words, and of details that the post does not have."""
    post_words, words = (re.findall(r"[^\W_]+", text.lower()) for text in (post, summary))
    details = FACT_WORDS.intersection(words)
    return len(details), len(words), len(details.difference(post_words))


def true_scores(posts: Sequence[str], summaries: Sequence[str]) -> list[float]:
    """Return each summary's score: +1 for a detail of its post, −1 for one that is made up, and −0.1 for a word."""
    counts = map(count_details, posts, summaries)
    return [details - 2 * made_up - 0.1 * words for details, words, made_up in counts]


def generated_posts(count: int, seed: str) -> Posts:
    """Return rows of a post and its summary."""
    rng = random.Random(seed)
    facts = [draw_facts(rng) for _ in range(count)]
    posts = [write_post(one, rng) for one in facts]
    return [(post, write_summary(one, rng)) for post, one in zip(posts, facts, strict=True)]


def generated_comparisons(count: int, seed: str, noise: float) -> Posts:
    """Return rows of a post, a chosen and a rejected summary. The closer their true scores, the likelier an error."""
    rng = random.Random(seed)
    rows: Posts = []
    while len(rows) < count:
        facts = draw_facts(rng)
        post, first, second = write_post(facts, rng), write_summary(facts, rng), write_summary(facts, rng)
        if first != second:
            one, other = true_scores([post, post], [first, second])
            prefers_first = rng.random() < (1 + math.tanh((one - other) / noise / 2)) / 2  # sigmoid(gap / noise)
            rows.append((post, first, second) if prefers_first else (post, second, first))
    return rows


@dataclass(frozen=True)
class RougeJudge:
    """Scores a response by its ROUGE-L F1, from 0 to 1, against the summary that `references` has for its prompt."""

    references: dict[str, str]

    def __call__(self, prompts: Sequence[str], responses: Sequence[str]) -> list[float]:
        scorer, pairs = RougeScorer(["rougeL"], use_stemmer=True), zip(prompts, responses, strict=True)
        return [scorer.score(self.references[prompt], response)["rougeL"].fmeasure for prompt, response in pairs]
