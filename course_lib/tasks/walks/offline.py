"""Offline methods on the walks: data of any quality, tables in place of networks, and ILQL's values read out."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from course_lib.core.episodes import Episodes, Pairs
from course_lib.core.sampler import probabilities
from course_lib.methods.dpo import dpo_loss
from course_lib.policies.steering import ILQLPolicy, Steering, steer, supported, tilt_of
from course_lib.tasks.walks import solver
from course_lib.tasks.walks.graph import END, Graph
from course_lib.tasks.walks.language import history_hidden
from course_lib.tasks.walks.solver import Policy, Values, expectile


def tabular_iql(graph: Graph, data: Episodes, tau: float, gamma: float = 1.0) -> list[Values]:
    """Run implicit Q-learning with one number for each state and move. Return the values after each sweep.

    It reads only the data, never the graph's edges. A move that the data never made has a Q of −∞.
    """
    state, action, reward = graph.states_in(data), data.actions, data.at_actions(data.rewards)
    next_state = torch.where(data.is_last, END, state.roll(-1))
    counts = torch.zeros(graph.states.legal.shape).index_put_((state, action), torch.tensor(1.0), accumulate=True)

    v, q = torch.zeros(len(counts) + 1), torch.zeros_like(counts)  # v[END], the extra entry, stays 0
    sweeps = []
    for _ in range(graph.max_moves):
        q[state, action] = reward + gamma * v[next_state]
        v[:END] = expectile(q, counts, tau)
        sweeps.append(Values(v[:END].clone(), q.masked_fill(counts == 0, -torch.inf)))
    return sweeps


@dataclass(frozen=True)
class Readout:
    """What an ILQL network says after every unfinished walk, in the order of `graph.histories`."""

    logits: Float[Tensor, "histories nodes"]
    advantage: Float[Tensor, "histories nodes"]
    v: Float[Tensor, "histories"]

    def policy(self, steering: Steering) -> Policy:
        """Return exactly the distribution that the sampler draws from with these settings."""
        tilts = tilt_of(self.advantage + self.v[:, None], self.v, steering)

        def tilt(tokens: Tensor | None) -> Tensor:
            return tilts if tokens is None else tilts.gather(1, tokens)

        choices = steer(supported(self.logits, steering.min_p), tilt, steering.beta, steering.top_k, steering.order)
        probs = probabilities(choices.scores, steering.temperature)
        return torch.zeros_like(self.logits).scatter_(1, choices.tokens, probs)


@torch.no_grad()
def read_out(policy: ILQLPolicy, graph: Graph) -> Readout:
    """Return what an ILQL policy says after every possible walk, so that it can be graded exactly."""
    hidden = history_hidden(policy.model, graph)
    logits = policy.model.logits(hidden, graph.histories.node.to(hidden.device))
    return Readout(logits.cpu(), policy.advantage(hidden).cpu(), policy.heads.value(hidden).cpu())


@torch.no_grad()
def learned_values(policy: ILQLPolicy, data: Episodes) -> Float[Tensor, "actions"]:
    """Return the network's V before each of the data's actions."""
    return policy.heads.value(policy.model.states(data.to(policy.model.device))).cpu()


def tilted_walker(graph: Graph, skill: float) -> Policy:
    """The random walker, with each walk's probability multiplied by exp(skill · return)."""
    states = graph.states
    return solver.regularised_optimum(states, solver.uniform_policy(states), 1.0, reward=skill * states.reward)[0]


def paired_walks(graph: Graph, policy: Policy, n_walks: int, seed: int) -> Episodes:
    """Walks of a policy on `graph.states`. Rows 0 and 1 have the same start, and so have 2 and 3, and so on."""
    generator, states = torch.Generator().manual_seed(seed), graph.states
    state = states.starts[torch.arange(n_walks) // 2 % len(states.starts)]
    nodes: list[Int[Tensor, "walks"]] = [states.node[state]]
    for _ in range(graph.max_moves):
        move = torch.multinomial(policy[state], 1, generator=generator)[:, 0]
        nodes.append(move.where(state != END, END))
        state = states.next[state, move].where(state != END, END)
    walks = [[node for node in walk if node != END] for walk in torch.stack(nodes, dim=1).tolist()]
    return graph.episodes(walks)


def counted_by_state(graph: Graph, episodes: Episodes) -> Policy:
    """Cloning with a table. Where the data never came, it walks at random."""
    counts = torch.zeros(graph.states.legal.shape)
    counts.index_put_((graph.states_in(episodes), episodes.actions), torch.tensor(1.0), accumulate=True)
    counts += 0.01 * graph.states.legal
    return counts / counts.sum(1, keepdim=True)


def steered_tables(graph: Graph, episodes: Episodes, tau: float, betas: tuple[float, ...]) -> list[Policy]:
    """ILQL with tables. A move that the data never made is taken for the worst."""
    q = tabular_iql(graph, episodes, tau)[-1].q.clamp(min=-graph.max_moves - 1)
    return [(counted_by_state(graph, episodes).log() + beta * q).softmax(1) for beta in betas]


def dpo_table(graph: Graph, pairs: Pairs, kl_coef: float, steps: int = 100) -> Policy:
    """DPO on a table of logits that starts as the random walker. A little decay holds what the data says little of."""
    reference = solver.uniform_policy(graph.states).log()
    logits = torch.zeros_like(reference, requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.1, weight_decay=0.3 * kl_coef / len(pairs))
    sides = [(side, graph.states_in(side), side.actions) for side in (pairs.chosen, pairs.rejected)]
    for _ in range(steps):
        log_ratios = F.log_softmax(reference + logits, 1) - reference.nan_to_num(neginf=0)
        chosen, rejected = (side.at_positions(log_ratios[state, move]).sum(1) for side, state, move in sides)
        dpo_loss(chosen, rejected, kl_coef).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return (reference + logits.detach()).softmax(1)
