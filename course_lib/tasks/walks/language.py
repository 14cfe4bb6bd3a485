"""Walks as a language: a small transformer for it, and what that transformer does after every possible walk."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from course_lib.core import ranks
from course_lib.core.devices import best_device
from course_lib.core.episodes import Episodes
from course_lib.core.errors import WorkbookError
from course_lib.core.fast.layers import speed_up
from course_lib.core.models import LanguageModel
from course_lib.core.seeding import seeded
from course_lib.runtime.config import Config, Count
from course_lib.tasks.walks.graph import END, GOAL, Graph
from course_lib.tasks.walks.solver import Policy


@dataclass(frozen=True)
class TransformerConfig(Config):
    n_layers: Count = 1
    width: Count = 64
    n_heads: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.n_heads:
            raise WorkbookError(f"width ({self.width}) must be a multiple of n_heads ({self.n_heads}).")


def walk_transformer(graph: Graph, config: TransformerConfig, seed: int = 0) -> LanguageModel:
    """An untrained GPT-2 whose words are the nodes, and which can only move along edges."""
    words = Tokenizer(models.WordLevel({str(node): node for node in range(graph.n_nodes)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    shape = GPT2Config(
        vocab_size=graph.n_nodes,
        n_positions=graph.max_moves + 1,
        n_embd=config.width,
        n_layer=config.n_layers,
        n_head=config.n_heads,
        activation_function="gelu",
        bos_token_id=GOAL,
        eos_token_id=GOAL,
        tie_word_embeddings=False,
    )
    with seeded(seed):
        network = GPT2LMHeadModel(shape)
        # GPT-2's tiny initial embeddings are soon drowned by attention's output, and the network then learns each
        # walk's luck by heart. Large ones make it look first at where it stands and how many moves are left.
        for embedding in (network.transformer.wte, network.transformer.wpe):
            torch.nn.init.normal_(embedding.weight)
    speed_up(network)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)  # the goal is EOS, but is written out like any node
    return LanguageModel(network, tokenizer, allowed=graph.edges.clone()).to(best_device())


def random_walker(graph: Graph, config: TransformerConfig | None = None, seed: int = 0) -> LanguageModel:
    """An untrained network whose logits are all 0, so that it takes each way out with exactly equal chance."""
    model = walk_transformer(graph, config or TransformerConfig(), seed)
    model.embeddings.data.zero_()
    # The best move depends on the node and the moves left together. Bent features find that far sooner than flat ones.
    for block in model.network.transformer.h:
        block.mlp.c_fc.weight.data *= 25
        block.attn.c_proj.weight.data.zero_()
    return model.requires_grad_(False)


def sentences(episodes: Episodes) -> list[str]:
    rows = zip(episodes.tokens.tolist(), episodes.lengths.tolist(), strict=True)
    return [" ".join(map(str, tokens[:length])) for tokens, length in rows]


@torch.no_grad()
def history_hidden(model: LanguageModel, graph: Graph) -> Float[Tensor, "histories width"]:
    """The model's hidden state after every unfinished walk, in the order of `graph.histories`."""
    tree = graph.histories
    hidden = torch.empty(len(tree), model.embeddings.shape[1], device=model.device)

    def read(rows: ranks.Rows) -> Float[Tensor, "tokens width"]:
        tokens = tree.tokens[rows].to(model.device)
        return model.hidden(tokens, tokens != GOAL)[tokens != GOAL].cpu()

    # One pass over a walk gives the states of all its beginnings, so only walks that go no further are read.
    for rows, states in ranks.each_shared(read, (tree.next == END).all(1).nonzero()[:, 0], 2048, is_cheap=True):
        tokens = tree.tokens[rows]
        path = [tree.starts[tokens[:, 0] - 1]]
        for move in tokens.T[1:]:
            path.append(tree.next[path[-1], move])
        hidden[torch.stack(path, dim=1)[tokens != GOAL]] = states.to(model.device)
    return hidden


@torch.no_grad()
def network_policy(model: LanguageModel, graph: Graph) -> Policy:
    """The model's next-token probabilities, as a policy on `graph.histories`."""
    return model.logits(history_hidden(model, graph), graph.histories.node.to(model.device)).softmax(1).cpu()
