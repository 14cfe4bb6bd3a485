"""How a plain response follows its prompt: as text, and as tokens."""

import re
import unicodedata
from collections.abc import Sequence

from course_lib.core.models import LanguageModel

# Thai, Lao, Tibetan, Burmese, Khmer, Chinese, Japanese and full-width forms. Korean has spaces between its words.
UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u3000-\u312f\u31f0-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]"
OPENING = re.compile(
    rf"""(?: \s | {UNSPACED} | [(\[{{„‚¿¡$£@\\_]
    | (?:^|[\s(\[{{=]) ['`‘“«]+        # a quote that opens
    | [\w)\]"'] [-–—+*/=<>^|&]+        # a hyphen, a tag's end, or an operator with no space before it: "2+2="
    )\Z""",
    re.VERBOSE,
)
CLOSING = re.compile(r"[\s.,;:!?%…)\]}”’»،؛؟।。、，：；！？）」』】》]|</|'(?:s|t|d|m|re|ve|ll)\b")


def space_between(prompt: str, response: str) -> str:
    """Return a space where a writer would put one, as after "TL;DR:", and nothing where not, as after "print("."""
    if not prompt or not response:
        return ""
    end = prompt[-40:]
    is_quoting = prompt.count('"') % 2 == 1 and '"' in (prompt[-1], response[0])
    is_unspaced = re.match(UNSPACED, response) and re.search(rf"{UNSPACED}\S*\Z", end)
    is_accent = unicodedata.category(response[0]).startswith("M")
    return "" if OPENING.search(end) or CLOSING.match(response) or is_quoting or is_unspaced or is_accent else " "


def encode_after(model: LanguageModel, prompts: Sequence[str], responses: Sequence[str]) -> list[list[int]]:
    """Return each response's tokens as they follow its prompt's. Alone, it would get a space from SentencePiece."""
    rows = model.encode(responses)
    is_word_level = model.tokenizer.is_fast and model.tokenizer.backend_tokenizer.decoder is None  # it has no spaces
    if is_word_level or not model.is_causal:
        return rows
    adds_space = model.decode([model.encode(["a"])[0] * 2]) != ["aa"]
    if not adds_space:
        return rows
    waiting = {index for index, prompt in enumerate(prompts) if prompt and responses[index]}
    # Encode each behind its prompt, and cut the prompt's tokens off. If a token spans the join, try a stand-in.
    for anchor in (None, "\ue000", "\n", "0"):
        heads = {index: anchor or prompts[index] for index in waiting}
        wholes = model.encode([head + responses[index] for index, head in heads.items()])
        for index, head, whole in zip(heads, model.encode(list(heads.values())), wholes, strict=True):
            if 0 < len(head) < len(whole) and whole[: len(head)] == head:
                rows[index] = whole[len(head) :]
                waiting.remove(index)
    return rows
