"""A reward model as its users meet it: texts in, numbers out."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from course_lib.core.episodes import Episodes, build_episodes, shorten
from course_lib.core.errors import WorkbookError
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import load_language_model
from course_lib.methods.preferences.model import RewardModel
from course_lib.runtime.storage import read_record


class RewardFunction(nn.Module):
    """From a list of whole texts, each with its prompt, to a list of numbers."""

    def __init__(self, reward: RewardModel, max_tokens: int) -> None:
        super().__init__()
        self.reward, self.max_tokens = reward, max_tokens

    def forward(self, texts: Sequence[str]) -> list[float]:
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise WorkbookError('A reward function takes a list of strings, such as ["The film was good."].')
        return self.reward.score(as_episodes(self.reward.model, texts, self.max_tokens)).tolist() if len(texts) else []


def holds_reward_function(folder: Path) -> bool:
    return (folder / "reward" / "reward.json").exists()


def load_reward_function(output_dir: str | Path) -> RewardFunction:
    folder = Path(output_dir).expanduser()
    config = read_record(folder / "run.json")["config"]
    base = load_language_model(folder / "sft", config.get("precision", "auto"), use_safetensors=True)
    return RewardFunction(RewardModel.load(folder / "reward", base), config.get("max_tokens", base.context))


def as_episodes(model: LanguageModel, texts: Sequence[str], max_tokens: int) -> Episodes:
    """A long text loses its middle: two responses to one prompt differ at the end."""
    limit = max(min(max_tokens, model.context), 2)
    rows = [[*shorten(tokens or [model.eos_id], limit - 1), model.eos_id] for tokens in model.encode_prompts(texts)]
    return build_episodes([row[:1] for row in rows], [row[1:] for row in rows], model.eos_id)
