"""The `workbook` command. Heavy libraries are imported only by the subcommand that needs them."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import course_lib
from course_lib.cli import notebooks
from course_lib.core.errors import WorkbookError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("workbook", description="Lessons on reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=course_lib.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="run lessons headless, through papermill", allow_abbrev=False)
    run.add_argument(
        "lessons", nargs="*", metavar="LESSON", help="such as 03, sentiment or project_ppo; none means all"
    )
    run.add_argument("--out", type=Path, metavar="DIR", help="write each lesson to DIR/<notebook name>/")
    sweep = commands.add_parser("sweep", help="run a lesson over a grid of values and seeds", allow_abbrev=False)
    sweep.add_argument("lesson", metavar="LESSON")
    sweep.add_argument(
        "-g", dest="grid", nargs="+", action="append", default=[], metavar=("NAME", "VALUE"),
        help="a parameter or setting, and the values to try",
    )  # fmt: skip
    sweep.add_argument("--seeds", nargs="+", metavar="SEED", help="the same as -g seed")
    sweep.add_argument("--out", type=Path, metavar="DIR", help="by default under runs/sweeps/")
    for command in (run, sweep):
        command.add_argument("--profile", help="smoke, laptop (the default) or full")
        command.add_argument("--processes", metavar="N", help="train on N processes, one for each GPU")
        command.add_argument(
            "-p", dest="parameters", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"),
            help="set a parameter",
        )  # fmt: skip
    check = commands.add_parser("check", help="run learners' notebooks, and say which exercises they solve")
    check.add_argument("path", type=Path, metavar="PATH", help="a notebook, or a folder of hand-ins")
    check.add_argument("--timeout", type=float, default=900, metavar="SECONDS", help="for each notebook (900)")
    check.add_argument("--marks", type=Path, metavar="FILE", help="the CSV to write; for a folder, its marks.csv")
    init = commands.add_parser("init", help="copy the notebooks into a folder")
    init.add_argument("folder", type=Path, nargs="?", metavar="DIR", help="by default, the one that `lab` opens")
    init.add_argument("lessons", nargs="*", metavar="LESSON", help="none means all")
    init.add_argument("--update", action="store_true", help="replace old copies by today's, keeping your work")
    init.add_argument("--paired", action="store_true", help="pair each notebook with a .py file, through jupytext")
    init.add_argument("--no-solutions", action="store_true", help="make handouts, with no solutions or stored outputs")
    commands.add_parser("lab", help="open the notebooks in JupyterLab, which is given any further options")
    doctor = commands.add_parser("doctor", help="report devices, versions and reachable models")
    doctor.add_argument("--train", action="store_true", help="check a few steps of every method on these devices")
    doctor.add_argument("--processes", metavar="N", help="with --train: on N processes, one for each GPU")
    doctor.add_argument("--precision", help="with --train: auto (the default), fp32, bf16 or fp16")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    arguments, rest = parser.parse_known_args(argv)
    if arguments.command in ("run", "init"):  # lessons may also follow the options
        arguments.lessons += [word for word in rest if not word.startswith("-")]
        rest = [word for word in rest if word.startswith("-")]
    if rest and arguments.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the kernel is given time to save
    try:
        return dispatch(arguments, rest)
    except WorkbookError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        advice = " To go on from the last checkpoint, repeat the command with -p resume true." * (
            arguments.command in ("run", "sweep")
        )
        print(f"Stopped.{advice}", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, usual)


def dispatch(arguments: argparse.Namespace, rest: list[str]) -> int:
    if arguments.command == "run":
        from course_lib.cli.running import run_lessons

        return run_lessons(notebooks.choose(arguments.lessons), parameters_from(arguments), arguments.out)
    if arguments.command == "sweep":
        from course_lib.cli.sweeping import sweep

        grid = arguments.grid + ([["seed", *arguments.seeds]] if arguments.seeds else [])
        return sweep(notebooks.choose([arguments.lesson])[0], grid, parameters_from(arguments), arguments.out)
    if arguments.command == "check":
        from course_lib.cli.checking import check

        return check(arguments.path.expanduser(), arguments.timeout, arguments.marks and arguments.marks.expanduser())
    if arguments.command == "doctor":
        return examine(arguments)
    if arguments.command == "init":
        from course_lib.cli.copies import Copier
        from course_lib.cli.lab import working_folder

        folder = arguments.folder.expanduser() if arguments.folder else working_folder()
        copier = Copier(folder, paired=arguments.paired, solutions=not arguments.no_solutions)
        copier.copy(notebooks.full_names(arguments.lessons), arguments.update)
        print(f"Next, inside {copier.folder}: workbook lab")
        return 0
    from course_lib.cli.lab import open_lab

    open_lab(rest)


def examine(arguments: argparse.Namespace) -> int:
    from course_lib.cli import doctor

    if not arguments.train and (arguments.processes or arguments.precision):
        raise WorkbookError("--processes and --precision are for `workbook doctor --train`.")
    doctor.describe_machine()
    if not arguments.train:
        return doctor.check_models()
    return doctor.check_training(arguments.processes or 1, arguments.precision or "auto")


def parameters_from(arguments: argparse.Namespace) -> dict[str, str]:
    flags = {"profile": arguments.profile, "num_processes": arguments.processes}
    return dict(arguments.parameters) | {name: value for name, value in flags.items() if value is not None}
