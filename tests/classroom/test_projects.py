"""The projects' checks, on wrong programs and on right ones, and their exact grade."""

import inspect
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from course_lib import WorkbookError
from course_lib.classroom.checker import Checked, Exercise
from course_lib.classroom.lessons import kit_of
from course_lib.classroom.projects import given, grading, project_grpo, project_ppo
from course_lib.classroom.projects.ppo_solution import rollout
from course_lib.core.seeding import seeded
from course_lib.methods import Lora, add_adapter
from course_lib.tasks.walks import random_graph, random_walker, solver
from course_lib.tasks.walks.frontier import Objective
from course_lib.tasks.walks.language import TransformerConfig, network_policy, walk_transformer

HERE = Path(__file__).parent
WRONG = runpy.run_path(HERE / "wrong_programs.py")["BY_PROJECT"]
KITS = {project: kit_of(f"project_{project}") for project in WRONG}
STAGES = {  # with the loop's probes alone, since its exam trains in full
    (project, name): replace(stage, exam=None) if name == "TRAIN" else stage
    for project, kit in KITS.items()
    for name, stage in vars(kit).items()
    if isinstance(stage, Checked)
}
FORMULAS = [key for key, stage in STAGES.items() if isinstance(stage, Exercise)]
STYLES = ("loops", "vectorised", "numpy")
GRAPH = random_graph(0, n_nodes=8, edge_probability=0.3, max_moves=5)


def slow_if(condition, *values):
    return pytest.param(*values, marks=[pytest.mark.slow] * condition)


def answers(project, style, edit=("", "")):
    """Return the names of a learner's notebook. Each check's result is the solution until it is replaced."""
    names = {stage.solution.__name__: stage.unsolved() for (one, _), stage in STAGES.items() if one == project}
    source = (HERE / "answers" / f"{project}_{style}.py").read_text("utf-8")
    assert edit[0] in source
    exec(source.replace(*edit), names)
    return names


def check_in_order(project, style):
    names = answers(project, style)
    for stage in (stage for (one, _), stage in STAGES.items() if one == project):
        name = stage.solution.__name__
        names[name] = verdict = stage.check(names[f"my_{name}"])
        assert verdict.status == "solved", (name, verdict.message)
    return names


def edited(solution, edits, folder):
    source = inspect.getsource(solution)
    for edit in edits.split(" ; "):
        old, new = (part.strip() for part in edit.split("->"))
        assert old in source, edit
        source = source.replace(old, new)
    (folder / "attempt.py").write_text(source, encoding="utf-8")
    return runpy.run_path(folder / "attempt.py", vars(inspect.getmodule(solution)))[solution.__name__]


@pytest.mark.parametrize(("project", "name"), [slow_if(key in FORMULAS, *key) for key in STAGES])
def test_wrong_programs_are_rejected_with_a_true_message(project, name, tmp_path):
    stage, programs = STAGES[project, name], WRONG[project][name]
    verdicts = {edit: stage.check(edited(stage.solution, edit, tmp_path)) for edit in programs}
    missed = {
        edit: one for edit, one in verdicts.items() if one.status != "not yet" or programs[edit] not in one.message
    }
    assert len(programs) >= 10
    assert missed == {}


@pytest.mark.parametrize(("project", "name"), [slow_if(key[1] == "LOSS", *key) for key in FORMULAS])
def test_each_known_mistake_gets_its_own_message(project, name):
    stage = STAGES[project, name]
    assert [stage.check(mistake).message for mistake in stage.mistakes.values()] == list(stage.mistakes)


@pytest.mark.parametrize(
    ("project", "style", "edit"),
    [
        ("ppo", "loops", ('new.exp() / batch["old_log_probs"][mask].exp()', 'new - batch["old_log_probs"][mask]')),
        ("ppo", "vectorised", ('batch["old_log_probs"]).exp()', 'batch["old_log_probs"])')),
        ("grpo", "loops", ("- old).exp()", "- old)")),
    ],
)
def test_a_mistake_is_named_however_it_is_written(project, style, edit):
    assert (
        "Take its `exp`" in STAGES[project, "LOSS"].check(answers(project, style, edit)[f"my_{project}_loss"]).message
    )


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("project", KITS)
def test_right_programs_written_from_the_text_alone_pass_every_probe(project, style):
    check_in_order(project, style)


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("project", KITS)
def test_they_reach_the_exact_optimum(project, style):
    verdict = KITS[project].TRAIN.check(check_in_order(project, style)["my_train"])
    assert verdict.status == "solved", verdict.message


def test_the_solutions_pass_and_are_flagged():
    assert {stage.check(stage.solution).status for stage in STAGES.values()} == {"flagged"}


def test_a_loop_that_passes_the_probes_and_learns_too_little_fails_the_exact_grade():
    def hasty(network, optimizer, task, settings):
        is_probe = task.max_new_tokens == 1
        project_ppo.TRAIN.solution(network, optimizer, task, settings if is_probe else settings.updated({"steps": 2}))

    verdict = project_ppo.TRAIN.check(hasty)
    assert verdict.status == "not yet"
    assert "0.95 is needed" in verdict.message


@pytest.mark.parametrize("style", STYLES)
def test_any_right_rollout_measures_the_kl_on_text(style, model):
    tuned, drawn = add_adapter(model, Lora()), []
    for weights in tuned.parameters():
        weights.data += weights.requires_grad * torch.randn_like(weights) / 3
    policy, reference = given.Actor(tuned), given.Actor(model)
    task = given.Task(torch.tensor([[5, 6]]), lambda *episodes: drawn.extend(episodes) or torch.zeros(200), 0, 4)
    task.eos = int(policy.next_logits(task.prompts(1)).argmax())  # so that some episodes end early
    own_rollout = answers("ppo", style)["my_rollout"]
    reviewed = grading.reviewed(own_rollout, model, task, 200, policy.next_logits, reference.next_logits)

    tokens, mask = drawn
    own, other = (torch.distributions.Categorical(logits=one(tokens)[:, :-1]) for one in (policy, reference))
    assert not mask[:, -1].all()
    by_text = (torch.distributions.kl_divergence(own, other) * mask).sum(1)
    assert reviewed.metrics["kl"] == pytest.approx(by_text.mean().item(), rel=1e-3)


def test_the_given_networks_bear_a_learners_habits(model, episodes):
    actor, critic, no_rows = given.Actor(model).train(), given.QCritic(model, episodes, "factored"), episodes.tokens[:0]
    torch.testing.assert_close(actor(episodes.tokens), actor(episodes.tokens))  # dropout stays off
    assert actor.next_logits(no_rows).shape == critic.next_q(no_rows).shape == (0, 257)


def test_ppos_exact_score_is_the_share_of_the_gap_in_its_objective():
    model = walk_transformer(GRAPH, TransformerConfig())
    model.embeddings.data *= 5
    policy, settings = grading.policy_of(given.Actor(model).next_logits, GRAPH), project_ppo.PPOSettings(kl_coef=0.7)
    torch.testing.assert_close(policy, network_policy(model, GRAPH))
    gap_closed = Objective(GRAPH, solver.uniform_policy(GRAPH.histories), 0.7).gap_closed(policy)
    score = grading.exact_score(GRAPH, policy, project_ppo.optimum(GRAPH, settings))
    assert score == pytest.approx(gap_closed, abs=1e-3)


def test_grpos_expected_gradient_is_zero_at_its_optimum_and_not_at_ppos():
    settings, states = project_grpo.GRPOSettings(group_size=2, n_prompts=40_000), GRAPH.states

    class Table(torch.nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.logits = torch.nn.Parameter(policy.log())

        def forward(self, tokens):
            moves_left = (GRAPH.max_moves - torch.arange(tokens.shape[1])).clamp(min=1)
            return self.logits[GRAPH.state_of(tokens.clamp(min=1), moves_left)].where(tokens[..., None] > 0, 0.0)

        def next_logits(self, tokens):
            return self(tokens)[:, -1]

    def gradient_at(policy):
        network, reference = Table(policy), Table(solver.uniform_policy(states))
        with seeded(0):
            batch = project_grpo.COLLECT.solution(network, reference, given.walk_task(GRAPH), settings)
        return torch.autograd.grad(project_grpo.LOSS.solution(network, batch, settings), network.logits)[0].norm()

    ppos = project_ppo.optimum(GRAPH, project_ppo.PPOSettings())
    assert gradient_at(project_grpo.optimum(GRAPH, settings)) < gradient_at(ppos) / 5


def test_the_walks_task_scores_a_rollout_by_its_return():
    task = given.walk_task(GRAPH)
    with seeded(0):
        tokens, mask = rollout(given.Actor(random_walker(GRAPH)).next_logits, task.prompts(99), task.eos, 5)
    walks = [row[: 1 + int(moves)] for row, moves in zip(tokens.tolist(), mask.sum(1), strict=True)]
    assert task.score(tokens, mask).tolist() == GRAPH.episodes(walks).returns.tolist()
    assert -6 in task.score(tokens, mask)


@pytest.mark.parametrize(
    ("kit", "setting"), [(project_ppo, {"walks.gamma": 0.9}), (project_grpo, {"walks.scale": True})]
)
def test_settings_that_the_solver_cannot_grade_are_refused(kit, setting):
    with pytest.raises(WorkbookError, match="The solver needs"):
        kit.PROFILES.config("laptop", setting)
