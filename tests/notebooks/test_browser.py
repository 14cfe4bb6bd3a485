"""Each lesson at `smoke` in a real JupyterLab, with its sliders moved by the keyboard.

To stay short, CI takes lesson 4, and `make test-all` the rest. If WORKBOOK_SCREENSHOTS names a folder,
it leaves a picture of every widget there, in the light theme and the dark one.
"""

import os
import re
from pathlib import Path

import jupytext
import nbformat
import pytest
from playwright.sync_api import expect

from course_lib.cli.notebooks import SHIPPED, lesson_names

LESSONS = [
    pytest.param(name, marks=pytest.mark.ci if name[:2] == "04" else pytest.mark.slow) for name in lesson_names()
]
PATIENCE = 300_000  # milliseconds


@pytest.mark.parametrize("name", LESSONS)
def test_it_runs_and_every_slider_changes_its_output(name, lab):
    notebook = jupytext.reads(
        (SHIPPED / f"{name}.py").read_text("utf-8").replace('"laptop"', '"smoke"', 1), "py:percent"
    )
    notebook.metadata.pop("jupytext")
    if name[:2] in ("10", "11"):  # they use the public calls, which rightly warn that one tiny step is always wrong
        notebook.cells.insert(
            0, nbformat.v4.new_code_cell('__import__("warnings").simplefilter("ignore", UserWarning)')
        )
    notebook.cells.append(nbformat.v4.new_code_cell('print("THE", "END")'))
    with lab.open(name, notebook) as page:
        lab.command(page, "notebook:run-all-cells")
        errors = page.locator('[data-mime-type="application/vnd.jupyter.stderr"], [data-mime-type$="jupyter.error"]')
        page.locator(".jp-OutputArea-output", has_text=re.compile("^THE END")).or_(errors).first.wait_for(
            state="attached"
        )
        assert errors.all_inner_texts() == []

        widgets = page.locator(".jp-OutputArea-output .widget-vbox:has(.jp-RenderedHTMLCommon)")
        expect(widgets).to_have_count(sum(cell.source.count("Explorer(") for cell in notebook.cells), timeout=PATIENCE)
        for widget in widgets.all():
            for slider in widget.locator(".noUi-handle").all():
                assert_it_matters(slider, widget.locator(".jp-RenderedHTMLCommon").last, page, lab)
        assert errors.all_inner_texts() == []
        assert not any("Error" in text[:80] for text in widgets.locator("pre").all_inner_texts())

        for theme in ("Light", "Dark") if (folder := os.environ.get("WORKBOOK_SCREENSHOTS")) else ():
            lab.command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
            page.wait_for_timeout(3000)
            for index, widget in enumerate(widgets.all()):
                widget.screenshot(path=Path(folder, f"{name}-{index}-{theme.lower()}.png"))
        lab.shut_down_kernel(page)


def assert_it_matters(slider, output, page, lab):
    """Neighbouring values may give the same text, so it goes to both ends."""
    before = output.inner_html()
    for key in ("End", "Home"):
        slider.press(key)
        page.wait_for_timeout(500)
        lab.wait_until_idle(page)
        for _ in range(10):
            if output.inner_html() != before:
                return
            page.wait_for_timeout(200)
    pytest.fail("A slider changed nothing")
