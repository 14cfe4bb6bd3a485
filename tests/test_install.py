"""The package as users get it: built, installed away from the checkout, and run from another folder."""

import os
import shutil
import subprocess
import sys

import pytest

from course_lib.cli.notebooks import SHIPPED, notebook_names


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
@pytest.mark.ci
def test_init_and_run_work_outside_the_checkout(tmp_path, origin):
    source, site, pip = tmp_path / "source", tmp_path / "site", (sys.executable, "-m", "pip", "--quiet")
    for name in ("course_lib", "notebooks"):
        shutil.copytree(SHIPPED.parent / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(SHIPPED.parent / name, source)
    if origin == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org")
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            call(*git, *step)
        package = f"git+{source.as_uri()}"
    call(*pip, "install", "--no-deps", "--target", site, package)

    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in call(
        sys.executable, "-c", "from course_lib.cli.notebooks import SHIPPED; print(SHIPPED)", **there
    )
    call(site / "bin" / "workbook", "init", "mine", **there)
    assert sorted(path.stem for path in tmp_path.glob("mine/*.ipynb")) == [*notebook_names(), "start_here"]
    there["cwd"] = tmp_path / "mine" if origin == "git" else tmp_path  # the user's copies, or the package's
    assert "bc_optimality" in call(site / "bin" / "workbook", "run", "01", "--profile", "smoke", **there)
