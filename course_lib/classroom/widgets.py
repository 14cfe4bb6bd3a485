"""Sliders over a plain function. With nobody at the notebook, the function's first picture is shown instead."""

import math
from base64 import b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any

import ipywidgets
from IPython.display import Image, display
from matplotlib.figure import Figure

from course_lib.classroom.plots import png
from course_lib.classroom.text import Html
from course_lib.core.errors import WorkbookError
from course_lib.core.ranks import in_live_notebook

View = Figure | Html | Sequence[Figure | Html]
OPTIONS = {"continuous_update": False, "style": {"description_width": "9em"}, "layout": {"width": "40em"}}


@dataclass(frozen=True)
class Slider:
    """One of `options`. The first `value` is added to them if need be. None, for "no limit", comes last."""

    label: str
    options: Sequence[Any]
    value: Any

    def widget(self) -> ipywidgets.ValueWidget:
        # To ipywidgets None means "nothing chosen", so infinity stands in for it.
        values = [math.inf if value is None else value for value in (self.value, *self.options)]
        options = [("all" if value == math.inf else f"{value:g}", value) for value in sorted(set(values))]
        return ipywidgets.SelectionSlider(description=self.label, options=options, value=values[0], **OPTIONS)


@dataclass(frozen=True)
class TextBox:
    label: str
    value: str

    def widget(self) -> ipywidgets.ValueWidget:
        return ipywidgets.Text(description=self.label, value=self.value, **OPTIONS)


@dataclass(frozen=True)
class Keypad:
    """A button for each key. Its value is the keys pressed so far, by their indices."""

    label: str
    keys: Sequence[str]
    value: tuple[int, ...] = ()

    def widget(self) -> ipywidgets.ValueWidget:
        pad = _Buttons(value=self.value, layout={"flex_flow": "row wrap"})
        effects = {key: lambda pressed, index=index: (*pressed, index) for index, key in enumerate(self.keys)}
        for name, effect in (effects | {"undo": lambda pressed: pressed[:-1], "restart": lambda _: ()}).items():
            button = ipywidgets.Button(description=name, layout={"width": "7em"})
            button.on_click(lambda _, effect=effect: pad.set_trait("value", effect(pad.value)))
            pad.children += (button,)
        return pad


class _Buttons(ipywidgets.HBox, ipywidgets.ValueWidget):
    pass


class Explorer:
    """Shows `view(**values)`, again whenever a control changes.

    It uses neither `interact` nor `Output`, which swallow exceptions: a broken view must fail a test.
    """

    def __init__(self, view: Callable[..., View], **controls: Slider | TextBox | Keypad) -> None:
        self.view, self.controls = view, controls

    @cached_property
    def inputs(self) -> dict[str, ipywidgets.ValueWidget]:
        return {name: control.widget() for name, control in self.controls.items()}

    @cached_property
    def output(self) -> ipywidgets.HTML:
        output = ipywidgets.HTML()
        output.add_class("jp-RenderedHTMLCommon")  # for the notebook's own style of table

        def redraw(_: object = None) -> None:
            values = {name: None if one.value == math.inf else one.value for name, one in self.inputs.items()}
            try:
                parts = self._parts(values)
            except Exception as error:
                output.value = f"<pre>{type(error).__name__}: {escape(str(error))}</pre>"
                if not isinstance(error, WorkbookError):  # bad input, such as too long a prompt, is no fault
                    raise
            else:
                output.value = "".join(map(_markup, parts))

        for widget in self.inputs.values():
            widget.observe(redraw, "value")
        redraw()
        return output

    def _parts(self, values: dict[str, Any]) -> Sequence[Figure | Html]:
        shown = self.view(**values)
        return shown if isinstance(shown, Sequence) else [shown]

    def _ipython_display_(self) -> None:
        if in_live_notebook():
            display(ipywidgets.VBox([*self.inputs.values(), self.output]))
            return
        settings = ", ".join(f"{control.label} = {control.value!r}" for control in self.controls.values())
        note = f"Run the notebook for the controls. Here {settings}."
        display(Html(f"<i>{escape(note)}</i>", note))
        for part in self._parts({name: control.value for name, control in self.controls.items()}):
            display(Image(png(part)) if isinstance(part, Figure) else part)


def _markup(part: Figure | Html) -> str:
    if isinstance(part, Html):
        return part._repr_html_()
    return f'<img style="max-width:100%" src="data:image/png;base64,{b64encode(png(part)).decode()}">'
