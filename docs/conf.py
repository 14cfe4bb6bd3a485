"""The book: Sphinx over the stored notebooks and these pages. Neither building it nor reading it needs a network."""

import re
from html import escape
from importlib.resources import files
from pathlib import Path

import nbformat
from docutils import nodes
from latex2mathml.converter import convert

from course_lib.cli.pages import with_controls

project = html_title = "RL workbook"
root_doc = "docs/index"
include_patterns = ["CHANGELOG.md", "docs/**.md", "notebooks/*.ipynb"]
exclude_patterns = ["**/.ipynb_checkpoints", "notebooks/start_here.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]

nb_execution_mode = "off"
nb_render_markdown_format = "myst"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autosummary_generate = False
default_role = "code"

html_theme = "furo"
html_math_renderer = "mathml"
html_static_path, html_css_files = ["static"], ["book.css"]
html_show_copyright = html_copy_source = False


def write_maths(translator, node):
    """As MathML, which browsers draw themselves."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    markup = convert(" ".join(node.astext().split()), display=display)
    markup = re.sub(r"<mi>(log|exp|min|max)</mi>", r'<mo lspace="0.17em" rspace="0.17em">\1</mo>', markup)
    translator.body.append(f'<span class="maths-{display}" title="{escape(node.astext())}">{markup}</span>')
    raise nodes.SkipNode


def add_controls(app, name, source):
    if name.startswith("notebooks/"):
        source[0] = nbformat.writes(with_controls(nbformat.reads(source[0], as_version=4)))


def finish(app, error):
    """A front door, and a font that has tall brackets and sums, which not every reader's system does."""
    font = files("ziamath") / "fonts" / "STIXTwoMath-Regular.ttf"
    Path(app.outdir, "_static", font.name).write_bytes(font.read_bytes())
    Path(app.outdir, "index.html").write_text('<meta http-equiv="refresh" content="0; url=docs/index.html">\n')


def setup(app):
    app.add_html_math_renderer("mathml", (write_maths, None), (write_maths, None))
    app.connect("source-read", add_controls)
    app.connect("build-finished", finish)
