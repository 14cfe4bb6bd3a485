"""Play many episodes side by side, turn by turn.

An episode's tokens only ever grow: what the model sampled, then the environment's text in the model's chat format, and
so on. Nothing is encoded again, so training sees the very tokens that were sampled.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from course_lib.core import ranks
from course_lib.core.chat import between_turns, naming_row, prompt_tokens, read_reply, turn_episodes, unforged
from course_lib.core.environments import LiveEpisode, MakeEnvironment, Start
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.messages import Message, Row
from course_lib.core.models import LanguageModel
from course_lib.core.readers import Context
from course_lib.core.sampler import rows_at_once
from course_lib.core.templates import Marked

GAMES_AT_ONCE = 256
USUAL_LENGTH = 128  # of an episode, in tokens. It sizes a batch before any has been played
Write = Callable[[list[Context]], Episodes]  # one turn after each context


@dataclass
class Transcript:
    """One episode, as tokens and as messages."""

    marked: Marked
    messages: list[Message]
    rewards: list[float]  # one for each of the agent's turns
    ended: bool = False
    turn_lengths: list[int] = field(default_factory=list)
    notes: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # for each turn, of its actions


def play(
    model: LanguageModel,
    write: Write,
    environment: MakeEnvironment,
    starts: Sequence[Start],
    limits: Sequence[int],
    max_turns: int,
    seeds: Sequence[int],
    label: str | None = None,
) -> list[Transcript]:
    """Play an episode from each start, with turns of up to `limits` tokens, until it ends or hits `max_turns`.

    It is also truncated when another turn might not fit in the model's context. Return the transcripts.
    """
    if not model.is_causal:
        raise WorkbookError("An encoder-decoder cannot play turn by turn. Choose a causal model.")
    longest = max(limits)

    def play_share(rows: ranks.Indices) -> list[Transcript]:
        """Play this rank's games. Each stays on one rank, with its environment and its KV cache."""
        games, contexts, played = {}, {}, {}
        for row in rows.tolist():
            games[row] = game = LiveEpisode(environment, starts[row], [*seeds, row])
            opening = [one | {"content": unforged(model, one["content"])} for one in game.messages]
            (first,) = prompt_tokens(model, [Row(opening, [], options=starts[row].options, where=game.where)])
            fix = "Shorten it, allow fewer tokens in a turn"
            model.check_length(len(first), longest, f"{game.where}: the text before turn 1", fix)
            contexts[row] = Context(first or [model.eos_id], row)
            played[row] = Transcript([(token, False) for token in contexts[row]], game.messages, game.rewards)
        if len({id(game.environment) for game in games.values()}) < len(games):
            raise WorkbookError("environment gave the same object twice. Each episode needs a new one.")

        # Sharded weights need every process in every pass, so one whose games are over writes turns that nobody reads.
        while ranks.anyone(bool(contexts)) if model.is_sharded else contexts:
            written = write([*contexts.values()] or [Context([model.eos_id], 0)])
            counts = written.action_mask.sum(1).tolist()
            notes = {name: written.note(name).split(counts) for name in written.notes}
            for index, (row, response) in enumerate(zip(list(contexts), written.responses, strict=False)):
                game, record, context, action = games[row], played[row], contexts[row], response[: limits[row]]
                text = game.step(read_reply(model, context, action)["content"])
                record.marked += [(token, True) for token in action]
                record.turn_lengths.append(len(action))
                record.ended = game.is_over
                for name, note in notes.items():
                    record.notes[name].append(note[index][: len(action)].clone())

                goes_on = not game.is_over and len(game.rewards) < max_turns
                with naming_row(Row("", where=f"{game.where}, after turn {len(game.rewards)}")):
                    reply = between_turns(model, action, text, starts[row].options) if goes_on else []
                if goes_on and len(context) + len(action) + len(reply) + longest <= model.context:
                    record.marked += [(token, False) for token in reply]
                    context.add_turn(action, reply)
                else:
                    del contexts[row]
        return list(played.values())

    size = rows_at_once(model, USUAL_LENGTH, GAMES_AT_ONCE)
    shares = ranks.each_shared(play_share, torch.arange(len(starts)), size, label, share_errors=not model.is_sharded)
    by_row = {row: one for rows, share in shares for row, one in zip(rows.tolist(), share, strict=True)}
    return [by_row[row] for row in range(len(starts))]


def n_cut_turns(model: LanguageModel, episodes: Episodes) -> int:
    """Count the turns that hit their token limit before a stop token, which the bare format does not have."""
    n_stopped = int(torch.isin(episodes.actions.cpu(), torch.tensor(model.stop_ids)).sum())
    return 0 if model.chat_format == "bare" else int(episodes.notes["turn"].amax(1).sum()) - n_stopped


def transcript_episodes(model: LanguageModel, played: Sequence[Transcript]) -> Episodes:
    """Return episodes with each turn's reward on its last action. The note `turn` counts the turns from 1."""
    episodes = turn_episodes(model, [one.marked for one in played], model.context)
    lengths = torch.tensor([length for one in played for length in one.turn_lengths])
    rewards = torch.zeros(episodes.n_actions)
    rewards[lengths.cumsum(0) - 1] = torch.tensor([reward for one in played for reward in one.rewards])
    notes = {name: torch.cat([part for one in played for part in one.notes[name]]) for name in played[0].notes}
    notes["turn"] = torch.cat([torch.arange(1, len(one.rewards) + 1) for one in played]).repeat_interleave(lengths)
    return replace(
        episodes,
        rewards=episodes.at_positions(rewards),
        ended=torch.tensor([one.ended for one in played]),
        notes={name: episodes.at_positions(note) for name, note in notes.items()},
    )
