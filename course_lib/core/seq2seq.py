"""An encoder-decoder model, such as T5, behind the interface of a causal one.

Episodes are laid out as for any model. The encoder reads the prompt, and the decoder writes the response.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from course_lib.core.episodes import Episodes, Tokens, length_mask
from course_lib.core.models import LanguageModel
from course_lib.core.readers import Reader, Seq2SeqReader, cache_arguments


class Seq2SeqModel(LanguageModel):
    is_causal = False

    @property
    def start_id(self) -> int:
        return self.network.config.decoder_start_token_id

    @property
    def context(self) -> int:
        """The limit for the prompt, and for the response. T5 was never trained on more."""
        return min(super().context, self.tokenizer.model_max_length)

    @property
    def stacks(self) -> list[nn.Module]:
        return [self.network.get_encoder(), self.network.get_decoder()]

    def adaptable_layers(self) -> dict[str, nn.Module]:
        """Return every linear layer. The output matrix's adapter is unused, but checkpoints hold it."""
        return {name: layer for name, layer in self.network.named_modules() if isinstance(layer, nn.Linear)}

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*tokens, self.eos_id] for tokens in self.encode(texts)]

    def read(self, prompts: Sequence[Tokens]) -> Reader:
        return Seq2SeqReader(self, prompts)

    def encoded(
        self, prompts: Int[Tensor, "batch time"], mask: Bool[Tensor, "batch time"]
    ) -> Float[Tensor, "batch time width"]:
        """Return the encoder's hidden states."""
        with self.computing_in(self.dtype):
            return self.network.get_encoder()(input_ids=prompts, attention_mask=mask).last_hidden_state

    def decoded(
        self,
        tokens: Int[Tensor, "batch new"],
        memory: Float[Tensor, "batch time width"],
        mask: Bool[Tensor, "batch time"],
        cache: Any = None,
    ) -> Float[Tensor, "batch new width"]:
        """Return the decoder's hidden state after each token. `memory` is the encoder's output."""
        with self.computing_in(self.dtype):
            decoder = self.network.get_decoder()
            hidden = decoder(
                input_ids=tokens,
                encoder_hidden_states=memory,
                encoder_attention_mask=mask,
                **cache_arguments(decoder, cache),
            ).last_hidden_state.float()
        is_scaled = getattr(self.network.config, "scale_decoder_outputs", False)  # the first T5s, with tied weights
        return hidden * hidden.shape[-1] ** -0.5 if is_scaled else hidden

    def states(self, episodes: Episodes) -> Float[Tensor, "actions width"]:
        episodes = episodes.to(self.device)
        in_prompt = length_mask(episodes.prompt_lengths)
        memory = self.encoded(episodes.tokens[:, : in_prompt.shape[1]], in_prompt)

        responses, in_response = episodes.by_response(episodes.actions)
        shifted = F.pad(responses[:, :-1], (1, 0), value=self.start_id)
        return self.decoded(shifted, memory, in_prompt)[in_response]
