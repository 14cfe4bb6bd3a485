"""The projects' checks, on wrong programs and on right ones, and their exact grade."""

import inspect
import runpy
from pathlib import Path

import pytest
import torch

from course_lib import WorkbookError
from course_lib.classroom.lessons import kit_of
from course_lib.classroom.projects import given, grading, project_grpo, project_ppo
from course_lib.classroom.projects.ppo_solution import rollout
from course_lib.classroom.projects.probes import ProjectStage
from course_lib.core.seeding import seeded
from course_lib.tasks.walks import random_graph, random_walker, solver
from course_lib.tasks.walks.frontier import Objective
from course_lib.tasks.walks.language import TransformerConfig, network_policy, walk_transformer

HERE = Path(__file__).parent
WRONG = runpy.run_path(HERE / "wrong_programs.py")["BY_PROJECT"]
STAGES = {
    (project, name): stage
    for project in WRONG
    for name, stage in vars(kit_of(f"project_{project}")).items()
    if isinstance(stage, ProjectStage)
}
GRAPH = random_graph(0, n_nodes=8, edge_probability=0.3, max_moves=5)


def each_stage(slow=()):
    cases = [pytest.param(*key, marks=pytest.mark.slow if key in slow else ()) for key in STAGES]
    return pytest.mark.parametrize(("project", "name"), cases)


def edited(solution, edits, folder):
    source = inspect.getsource(solution)
    for edit in edits.split(" ; "):
        old, new = (part.strip() for part in edit.split("->"))
        assert old in source, edit
        source = source.replace(old, new)
    (folder / "attempt.py").write_text(source, encoding="utf-8")
    return runpy.run_path(folder / "attempt.py", vars(inspect.getmodule(solution)))[solution.__name__]


@each_stage()
def test_wrong_programs_are_rejected_with_their_cause(project, name, tmp_path):
    stage, programs = STAGES[project, name], WRONG[project][name]
    verdicts = {edit: stage.check(edited(stage.solution, edit, tmp_path)) for edit in programs}
    missed = {
        edit: one for edit, one in verdicts.items() if one.status != "not yet" or programs[edit] not in one.message
    }
    assert len(programs) >= 10
    assert missed == {}


@each_stage(slow=[("grpo", "TRAIN"), ("ilql", "TRAIN")])  # these train in full; PPO stands for the three
def test_a_right_program_written_from_the_text_alone_is_accepted(project, name):
    stage = STAGES[project, name]
    answer = runpy.run_path(HERE / "answers" / f"{project}_answers.py")[stage.solution.__name__]
    verdict = stage.check(answer)
    assert (verdict.status, verdict.function) == ("solved", answer), verdict.message


@each_stage(slow=[(project, "TRAIN") for project in WRONG])
def test_the_solution_is_accepted(project, name):
    assert (
        STAGES[project, name].check(STAGES[project, name].solution).status == "flagged"
    )  # right, but not written anew


def test_a_loop_that_passes_the_probes_and_learns_too_little_fails_the_exact_grade():
    def hasty(network, optimizer, task, settings):
        is_probe = task.max_new_tokens == 1
        project_ppo.TRAIN.solution(network, optimizer, task, settings if is_probe else settings.updated({"steps": 2}))

    verdict = project_ppo.TRAIN.check(hasty)
    assert verdict.status == "not yet"
    assert "0.95 is needed" in verdict.message


def test_an_unsolved_stage_says_so_and_whose_code_runs():
    def blank(*_):
        raise NotImplementedError

    gae = runpy.run_path(HERE / "answers" / "ppo_answers.py")["gae"]
    solved, unsolved = project_ppo.GAE.check(gae), project_ppo.TRAIN.check(blank)
    assert "<details><summary>Solution" in unsolved._repr_html_()
    rows = repr(grading.authorship({"GAE": solved, "Loop": unsolved}, {"Rollout": solved})).splitlines()[1:]
    assert rows == [
        "GAE | solved | the solution's",
        "Loop | not attempted | the solution's",
        "Rollout | solved | yours",
    ]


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
        kit.PROFILES["laptop"].updated(setting)
