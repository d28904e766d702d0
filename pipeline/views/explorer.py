"""A preview with sliders. This module is imported on demand, because it needs ipywidgets."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets
import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.holes import as_floats
from pipeline.errors import PipelineError
from pipeline.graph import Node
from pipeline.util import markup
from pipeline.views import knobs
from pipeline.views.preview import Preview
from pipeline.views.regions import View

Show = Callable[[Node, Mapping[str, Any]], Preview]


class Explorer(widgets.VBox):  # type: ignore[misc]
    """The widget that `Image.explore` returns.

    `image` is the `Image` with the sliders' current values, and `preview` is the `Preview` shown.
    """

    def __init__(
        self, image: Node, position: Mapping[str, Any], show: Show, wrap: Callable[[Any], Any]
    ) -> None:
        self._original, self._position, self._show, self._wrap = image, position, show, wrap
        self.image, self.preview = wrap(image), show(image, position)
        self._picture = widgets.Image(value=self.preview._repr_png_(), format="png")
        self._picture.layout = {"max_width": "100%", "object_fit": "contain"}
        self._message = widgets.HTML()
        self._position_sliders = self._make_position_sliders(self.preview._view, image)
        self._parameter_sliders = {
            knob: self._slider(knob.label, knob.value, knob.low, knob.high, knob.tick)
            for knob in knobs.knobs(image, *self._value_range())
        }
        columns = [
            widgets.VBox(list(each.values()))
            for each in (self._position_sliders, self._parameter_sliders)
        ]
        sliders = widgets.HBox(columns, layout={"flex_flow": "row wrap"})
        super().__init__([sliders, self._message, self._picture])

    def _value_range(self) -> tuple[float, float]:
        pixels = as_floats(self.preview.before, self.preview._nodata[0])
        pixels = pixels[np.isfinite(pixels)]
        return (float(pixels.min()), float(pixels.max())) if pixels.size else (0, 1)

    def _make_position_sliders(self, view: View, image: Node) -> dict[str, Any]:
        """Make a slider for the region's start along each axis on which the region can move."""
        return {
            letter: self._slider(letter, span.start, 0, length - len(span), 1)
            for letter, span, length in zip(
                image.spec.axes, view.crop.box, image.spec.shape, strict=True
            )
            if letter != CHANNEL and len(span) < length
        }

    def _slider(self, label: str, value: float, low: float, high: float, tick: float) -> Any:
        kind = widgets.IntSlider if isinstance(value, int) else widgets.FloatSlider
        slider = kind(value, min=low, max=high, step=tick, description=label)
        slider.continuous_update = False
        slider.readout_format = f".{max(-math.floor(math.log10(tick)), 0)}f"
        slider.style.description_width = "2em" if len(label) == 1 else "17em"
        slider.layout.width = "22em" if len(label) == 1 else "37em"
        slider.observe(self._update, "value")
        return slider

    def _update(self, _: object) -> None:
        view = self.preview._view
        position = {CHANNEL: self._position[CHANNEL]} if CHANNEL in self._position else {}
        for letter, span in zip(view.axes, view.crop.box, strict=True):
            if letter != CHANNEL:
                start = (
                    self._position_sliders[letter].value
                    if letter in self._position_sliders
                    else span.start
                )
                position[letter] = (
                    slice(start, start + len(span)) if letter in view.shown else start
                )
        self._picture.layout.opacity = "0.5"
        try:
            image = knobs.tuned(
                self._original, {k: each.value for k, each in self._parameter_sliders.items()}
            )
            self.preview = self._show(image, position)
        except PipelineError as error:
            self._message.value = f'<span style="color:#d04437">{markup.escaped(error)}</span>'
        else:
            self.image, self._message.value = self._wrap(image), ""
            self._picture.value = self.preview._repr_png_()
            self._picture.layout.opacity = "1"
