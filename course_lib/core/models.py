"""A causal language model as two steps: tokens to hidden states, and hidden states to logits.

With the steps apart, a method computes logits only for the tokens that are actions.
"""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from course_lib.core import fast
from course_lib.core.devices import autocast, tf32_products
from course_lib.core.episodes import Episodes, Pairs, Tokens, join_episodes, per_action
from course_lib.core.errors import TooLongError, WorkbookError, first_line
from course_lib.core.fast.decoding import JoinedTrunk, can_join
from course_lib.core.fast.frozen_blocks import shared_blocks
from course_lib.core.fast.gradients import frozen_log_probs, recomputed_log_probs
from course_lib.core.fast.packing import can_pack, pack
from course_lib.core.fast.products import linear, rounding_once
from course_lib.core.layers import blocks_of, matrix_layers
from course_lib.core.outputs import has_linear_output, own_logits
from course_lib.core.readers import CausalReader, Reader, Rereader, cache_arguments
from course_lib.core.templates import Template, tokenizing

# How a conversation becomes tokens:
#   "template"  by the tokenizer's chat template
#   "plain"     as "User: Hi\nAssistant:"
#   "format_1"  like "plain", but decoding drops every special token. Stored policies may have it
#   "bare"      the turns' tokens with nothing between them, for a made-up language
ChatFormat = Literal["template", "plain", "format_1", "bare"]
# How a string prompt is read. "unexpected" is as text, by a stored policy that was trained on conversations.
StringPrompt = Literal["text", "user_turn", "unexpected"]


class LanguageModel(nn.Module):
    """A `transformers` causal model and its tokenizer. It computes in `dtype`, under autocast.

    `allowed[a, b]`, if given, says whether token b may follow token a; other tokens get no probability.
    """

    allowed: Bool[Tensor, "vocab vocab"] | None
    is_causal: ClassVar[bool] = True

    def __init__(self, network: Any, tokenizer: Any, allowed: Bool[Tensor, "vocab vocab"] | None = None) -> None:
        super().__init__()
        self.network = network
        self.tokenizer = tokenizer
        self.register_buffer("allowed", allowed)
        self.dtype = torch.float32  # of the trunk
        self.output_dtype = torch.float32  # of the product with the output matrix
        self.uses_tf32 = False
        self.temperature = 1.0  # which divides the logits
        self.is_sharded = False  # if so, every rank must take part in every pass
        self.chat_format: ChatFormat = "template" if self.is_causal and tokenizer.chat_template else "plain"
        self.string_prompt: StringPrompt = "text"
        self.rewards_get_messages = False  # even for rows that were strings
        self._template = Template(tokenizer)
        self._centred: tuple[tuple[Any, ...], Tensor] | None = None
        self.eval()
        self.uses_cache = True  # loading turns it off if the key-value cache gives wrong states
        self._trunk_name, self._stack_name = _find_trunk_and_stack(network)
        self.has_linear_output = not self.is_causal or has_linear_output(network, self._trunk_name)

    @property
    def device(self) -> torch.device:
        return self.embeddings.device

    @property
    def embeddings(self) -> Float[Tensor, "vocab width"]:
        """The output matrix: one row for each token."""
        return self.network.get_output_embeddings().weight

    @property
    def eos_id(self) -> int:
        """The token that is put at the end of a text."""
        eos = self.tokenizer.eos_token_id
        if eos is None:
            eos = self.network.config.get_text_config().eos_token_id
        return eos[0] if isinstance(eos, list | tuple) and eos else eos

    @property
    def template(self) -> Template | None:
        return self._template if self.chat_format == "template" else None

    @property
    def stop_ids(self) -> list[int]:
        """Every token that ends a response: EOS, and often a chat model's end-of-turn token."""
        stops: list[Any] = [self.eos_id, *(self.template.stop_ids if self.template else ())]
        for config in (self.network.config, getattr(self.network, "generation_config", None)):
            named = getattr(config, "eos_token_id", None)
            if isinstance(named, list | tuple):
                stops += named
            elif named in self.tokenizer.added_tokens_decoder:  # any other is a stale default
                stops.append(named)
        return list(dict.fromkeys(stops))

    @property
    def bits(self) -> int | None:
        """16 if its frozen matrices are stored in bf16, and 8 or 4 if they are quantised. None is fp32."""
        quantised = (bits for bits in (8, 4) if getattr(self.network, f"is_loaded_in_{bits}bit", False))
        return next(quantised, 16 if self.embeddings.itemsize == 2 else None)

    @property
    def context(self) -> int:
        """The most tokens that it can read at once."""
        config = self.network.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return limit if limit and limit > 0 else 2**31

    @property
    def is_exact(self) -> bool:
        """Whether the sampler's log-probabilities equal a training pass's, as they do in fp32."""
        return self.dtype == self.output_dtype == torch.float32 and not self.uses_tf32 and self.bits in (None, 16)

    @property
    def trunk(self) -> nn.Module:
        """The part of the network that turns tokens into hidden states."""
        return self.network.get_submodule(self._trunk_name)

    @property
    def stacks(self) -> list[nn.Module]:
        """The decoder, after the encoder if any. Each has embeddings, blocks and a final norm."""
        return [self.network.get_submodule(self._stack_name)]

    def adaptable_layers(self) -> dict[str, nn.Module]:
        """Return the linear layers of the text blocks that LoRA can adapt, by name."""
        inside = {layer for stack in self.stacks for layer in blocks_of(stack).modules()}
        # peft cannot wrap the first two. The rest choose experts or keys, which is not continuous.
        unfit = r"(mixer|mamba)\.out_proj$|o_a_proj$|router|\.gate$|indexer"
        return {
            name: layer
            for name, layer in matrix_layers(self.network).items()
            if layer in inside and isinstance(layer, nn.Linear | Conv1D) and not re.search(unfit, name)
        }

    def check_length(self, n_prompt: int, n_response: int, what: str, fix: str = "Shorten it") -> None:
        """Refuse a prompt and response that do not fit in the context."""
        needed = n_prompt + n_response if self.is_causal else max(n_prompt, n_response)
        if needed > self.context:
            raise TooLongError(
                f"{what} has {n_prompt} tokens, and up to {n_response} to write. That is over the model's limit of "
                f"{self.context}. {fix}, or choose a model with a longer context."
            )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return token ids, with no special tokens: a text that spells one out stays text."""
        texts = list(texts)
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        chunks = (texts[first : first + 1024] for first in range(0, len(texts), 1024))  # to save memory
        try:
            with tokenizing:
                return [tokens for chunk in chunks for tokens in self.tokenizer(chunk, **options).input_ids]
        except Exception as error:  # tokenizers raises a bare Exception
            raise WorkbookError(
                f"The model cannot read a text ({first_line(error)}). Use valid Unicode, and words that it knows."
            ) from error

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return token ids like `encode`, after BOS if the model was trained with one."""
        with tokenizing:
            start = [token for token in self.tokenizer("").input_ids if token == self.tokenizer.bos_token_id]
        return [start + tokens for tokens in self.encode(texts)]

    def decode(self, rows: Sequence[Tokens]) -> list[str]:
        """Return texts without BOS, EOS, padding and turn markers. Tokens such as <think> stay."""
        tokenizer = self.tokenizer
        if self.chat_format == "format_1" or not self.is_causal:
            with tokenizing:
                return [tokenizer.decode(list(row), skip_special_tokens=True) for row in rows]
        markers = {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id, *self.stop_ids}
        if self.template:
            markers |= self.template.control_ids
        markers &= tokenizer.added_tokens_decoder.keys()
        kept = [[token for token in row if token not in markers] for row in rows]
        with tokenizing:
            return [tokenizer.decode(row, skip_special_tokens=False) for row in kept]

    @contextmanager
    def computing_in(self, dtype: torch.dtype) -> Iterator[None]:
        with autocast(self.device, dtype), tf32_products(self.uses_tf32):
            yield

    def rounded_weights(self) -> AbstractContextManager[None]:
        """Return a context in which passes without gradients share one 16-bit copy of each matrix."""
        return rounding_once() if fast.is_on() and not self.is_sharded else nullcontext()

    def read(self, prompts: Sequence[Tokens]) -> Reader:
        """Run the prompts through the model. Return a reader that continues them token by token."""
        return CausalReader(self, prompts) if self.uses_cache else Rereader(self, prompts)

    @contextmanager
    def reading(self, prompts: Sequence[Tokens], n_tokens: int) -> Iterator[Reader]:
        """Yield the quickest reader for up to `n_tokens` more. The weights must not change meanwhile."""
        if can_join(self, n_tokens):
            yield CausalReader(self, prompts, JoinedTrunk(self))
            return
        with self.rounded_weights():
            yield self.read(prompts)

    def hidden(
        self, tokens: Int[Tensor, "batch new"], attention_mask: Bool[Tensor, "batch time"] | None, cache: Any = None
    ) -> Float[Tensor, "batch new width"]:
        """Return the hidden state after each token. Padding on the right needs no mask.

        With a key-value `cache`, give only the new tokens, which are then added to it.
        """
        inputs = {"input_ids": tokens}
        if attention_mask is not None:  # left padding must not shift the positions
            positions = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            inputs |= {"attention_mask": attention_mask.long(), "position_ids": positions}
        return self.run_trunk(self.trunk, inputs, cache).float()

    def states(self, episodes: Episodes) -> Float[Tensor, "actions width"]:
        """Return the hidden state before each action."""
        episodes = episodes.to(self.device)
        return self.states_at(episodes.tokens[:, :-1], episodes.lengths - 1, episodes.places)

    def states_at(
        self, tokens: Int[Tensor, "batch time"], lengths: Int[Tensor, "batch"], wanted: Int[Tensor, "n"]
    ) -> Float[Tensor, "n width"]:
        """Return the hidden states at `wanted`, which indexes the flattened, right-padded batch."""
        trunk, inputs = self.trunk, {"input_ids": tokens}
        if can_pack(self, tokens.shape[1]) and fast.pays_for(self, tokens.numel()):
            packing = pack(tokens, lengths)
            shared = shared_blocks(self)
            if shared:
                trunk = shared.trunk_for(trunk, packing, tokens, lengths)
            if shared or packing.is_shorter:
                inputs = packing.inputs
                wanted = packing.places.flatten()[wanted]
        return self.run_trunk(trunk, inputs).flatten(0, 1).index_select(0, wanted).float()

    def run_trunk(
        self, trunk: nn.Module, inputs: dict[str, Any], cache: Any = None
    ) -> Float[Tensor, "batch time width"]:
        """Return the last hidden states of this model's trunk, or of a patched copy of it."""
        with self.computing_in(self.dtype):
            return trunk(**inputs, **cache_arguments(trunk, cache)).last_hidden_state

    def of_pairs(
        self, work: Callable[[Episodes], Float[Tensor, "batch"]], pairs: Pairs
    ) -> tuple[Float[Tensor, "pairs"], Float[Tensor, "pairs"]]:
        """Return `work(chosen)` and `work(rejected)`: from one pass, if packing shares their prompt."""
        if not can_pack(self):
            return work(pairs.chosen), work(pairs.rejected)
        both = work(join_episodes([pairs.chosen, pairs.rejected]))
        return both[: len(pairs)], both[len(pairs) :]

    def reading_order(self, episodes: Episodes) -> Int[Tensor, "batch"]:
        """Return an order for batching: by shared prefix if batches are packed, and else by length."""
        if can_pack(self, episodes.tokens.shape[1]):
            return episodes.tokens.cpu().unique(dim=0, return_inverse=True)[1].argsort(stable=True)
        return episodes.lengths.cpu().argsort(stable=True)

    def logits(self, hidden: Float[Tensor, "n width"], previous: Int[Tensor, "n"]) -> Float[Tensor, "n vocab"]:
        """Return the next-token logits of hidden states whose latest token is `previous`."""
        if self.has_linear_output:
            logits = self.raw_logits(hidden, self.output_matrix())
        else:
            with self.computing_in(self.output_dtype):
                logits = own_logits(self.network, self._trunk_name, hidden)
        return self.mask_illegal(logits if self.temperature == 1 else logits / self.temperature, previous)

    def raw_logits(self, hidden: Float[Tensor, "n width"], matrix: Tensor) -> Float[Tensor, "n vocab"]:
        """Return the product with `output_matrix()`, with no mask for illegal tokens."""
        with self.computing_in(self.output_dtype):
            return linear(hidden, matrix, self.network.get_output_embeddings().bias).float()

    def mask_illegal(
        self, scores: Float[Tensor, "... n vocab"], previous: Int[Tensor, "n"]
    ) -> Float[Tensor, "... n vocab"]:
        return scores if self.allowed is None else scores.masked_fill(~self.allowed[previous], -torch.inf)

    def log_probs(
        self, episodes: Episodes, states: Float[Tensor, "actions width"] | None = None
    ) -> Float[Tensor, "actions"]:
        """Return log π(action | state) for each action. Pass `states` if you have them already."""
        episodes = episodes.to(self.device)
        states = self.states(episodes) if states is None else states
        if fast.is_on() and not (self.has_linear_output and self.temperature == 1):
            return recomputed_log_probs(self, states, episodes.previous, episodes.actions)
        if fast.is_on() and not (self.embeddings.requires_grad and torch.is_grad_enabled()):
            return frozen_log_probs(self, states, episodes.previous, episodes.actions)
        return -F.cross_entropy(self.logits(states, episodes.previous), episodes.actions, reduction="none")

    @torch.no_grad()
    def all_log_probs(self, episodes: Episodes, size: int | None = 32) -> Float[Tensor, "batch time-1"]:
        """Return `log_probs` at their positions, and 0 elsewhere. Ranks share batches of `size`."""
        return per_action(self.log_probs, episodes, size, self.reading_order(episodes))

    @torch.no_grad()
    def paired_log_probs(self, pairs: Pairs, size: int = 8) -> list[Float[Tensor, "pairs time-1"]]:
        """Return `all_log_probs` of the chosen and the rejected sides, with each pair in one batch."""
        sides = (pairs.chosen, pairs.rejected)
        order = (pairs.lengths.argsort(stable=True)[:, None] + torch.tensor([0, len(pairs)])).flatten()
        both = per_action(self.log_probs, join_episodes(sides), 2 * size, order).split(len(pairs))
        return [one[:, : side.action_mask.shape[1]] for one, side in zip(both, sides, strict=True)]

    def tempered(self, temperature: float) -> Self:
        """Return a view of this very network, whose logits are divided by `temperature`."""
        if temperature == self.temperature:
            return self
        view = copy.copy(self)
        view.temperature = temperature
        return view

    def sharing_weights(self) -> Self:
        """Return a copy that shares this model's layers. Wrapping one there leaves this model alone."""
        leaves = [layer for layer in self.modules() if not list(layer.children())]
        shared = (*leaves, *matrix_layers(self).values(), self.tokenizer, self._template, self._centred)
        return copy.deepcopy(self, {id(part): part for part in shared})

    def unfreeze(self, n_layers: int | None) -> None:
        """Train only the top `n_layers` blocks and the final norm: 0 is nothing, and None is everything."""
        self.requires_grad_(n_layers is None)
        if not n_layers:
            return
        for stack in self.stacks:
            parts = list(stack.children())
            blocks = blocks_of(stack)
            if n_layers > len(blocks):
                raise WorkbookError(f"n_layers_unfrozen is {n_layers}, but the model has {len(blocks)} layers.")
            later = [part for part in parts[parts.index(blocks) + 1 :] if not isinstance(part, nn.Embedding)]
            # OPT lists these two before its blocks.
            later += [part for name, part in stack.named_children() if name in ("final_layer_norm", "project_out")]
            nn.ModuleList([*blocks[-n_layers:], *later]).requires_grad_(True)

    def output_matrix(self) -> Float[Tensor, "vocab width"]:
        """Return the output matrix, less its mean row if the product is in 16 bits.

        That leaves the softmax unchanged, and spends no digits on an offset that all logits share.
        """
        weight = self.embeddings
        if self.bits == 16:  # it is rounded already, and a centred one would be a second copy
            return weight
        if self.output_dtype == torch.float32 or weight.requires_grad:
            self._centred = None
            return weight if self.output_dtype == torch.float32 else weight - weight.mean(0).detach()
        version = (weight.data_ptr(), weight._version, self.output_dtype)
        if self._centred is None or self._centred[0] != version:
            self._centred = version, (weight - weight.mean(0)).to(self.output_dtype)
        return self._centred[1]


def _find_trunk_and_stack(network: Any) -> tuple[str, str]:
    """Return the names of the trunk, and of the module in it that holds the text model's blocks."""
    embeddings = network.get_input_embeddings()
    path = next(name for name, part in network.named_modules() if part is embeddings).split(".")
    around = [".".join(path[:depth]) for depth in range(len(path) - 1, 0, -1)]  # the innermost first
    inside = [name for name, _ in network.get_submodule(path[0]).named_modules(prefix=path[0])]
    return path[0], next((name for name in around + inside if blocks_of(network.get_submodule(name))), path[0])
