"""A preview with sliders. This module is imported on demand, because it needs ipywidgets."""

import contextlib
import io
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets
import numpy as np
import PIL.Image

from pipeline.core.axes import CHANNEL
from pipeline.core.holes import as_floats
from pipeline.errors import InvalidValueError, PipelineError, brief
from pipeline.graph import Node
from pipeline.util import markup
from pipeline.views import knobs, painting
from pipeline.views.preview import Preview
from pipeline.views.regions import by_letter

Show = Callable[[Node, Mapping[str, Any]], Preview]


class Explorer(widgets.VBox):  # type: ignore[misc]
    """The widget that `Image.explore` returns.

    The sliders are its only state: `image` and `preview` give what the sliders show, or raise.
    """

    def __init__(
        self, image: Node, position: Mapping[str, Any], show: Show, wrap: Callable[[Any], Any]
    ) -> None:
        self._original, self._show, self._wrap = image, show, wrap
        position = by_letter(image, position)
        self._channels = {CHANNEL: position[CHANNEL]} if CHANNEL in position else {}
        self._preview = show(image, position)
        self._view, self._png = self._preview._view, self._preview._repr_png_()
        self._picture = widgets.Image(value=self._png, format="png")
        self._picture.layout = {"max_width": "100%", "object_fit": "contain"}
        # The line keeps its height while it is empty, so that the picture does not jump.
        self._message = widgets.HTML(layout={"min_height": "2.2em"})
        self._position_sliders = self._make_position_sliders()
        self._parameter_sliders = {
            knob: self._slider(knob.label, knob.value, knob.low, knob.high, knob.tick)
            for knob in knobs.knobs(image, *self._value_range())
        }
        self._set_readouts()
        self._previewed: list[float] | None = self._slider_values()  # None while it is stale
        columns = [
            widgets.VBox(list(each.values()))
            for each in (self._position_sliders, self._parameter_sliders)
        ]
        sliders = widgets.HBox(columns, layout={"flex_flow": "row wrap"})
        super().__init__([sliders, self._message, self._picture])

    @property
    def image(self) -> Any:
        """The `Image` with the sliders' values. Raises `ValueError` if a step refuses them."""
        return self._wrap(self._tuned())

    @property
    def preview(self) -> Preview:
        """The `Preview` for the sliders' values. If its last attempt failed, it is tried again."""
        if self._previewed != self._slider_values():
            self._refresh()
        return self._preview

    def _value_range(self) -> tuple[float, float]:
        pixels = as_floats(self._preview.before, self._preview._nodata[0])
        pixels = pixels[np.isfinite(pixels)]
        return (float(pixels.min()), float(pixels.max())) if pixels.size else (0, 1)

    def _make_position_sliders(self) -> dict[str, Any]:
        """Make a slider for the region's start along each axis on which the region can move."""
        spec = self._original.spec
        return {
            letter: self._slider(letter, span.start, 0, length - len(span), 1)
            for letter, span, length in zip(spec.axes, self._view.crop.box, spec.shape, strict=True)
            if letter != CHANNEL and len(span) < length
        }

    def _slider(self, label: str, value: float, low: float, high: float, tick: float) -> Any:
        kind = widgets.IntSlider if isinstance(value, int) else widgets.FloatSlider
        # A slider would silently move a value that is outside its range, if only by rounding.
        slider = kind(value, min=min(low, value), max=max(high, value), step=tick)
        slider.description, slider.continuous_update = label, False
        slider.style.description_width = "2em" if len(label) == 1 else "17em"
        slider.layout.width = "22em" if len(label) == 1 else "37em"
        slider.observe(self._on_move, "value")
        return slider

    def _set_readouts(self) -> None:
        for knob, slider in self._parameter_sliders.items():
            slider.readout_format = knob.readout_format(slider.value)

    def _slider_values(self) -> list[float]:
        sliders = *self._position_sliders.values(), *self._parameter_sliders.values()
        return [slider.value for slider in sliders]

    def _tuned(self) -> Node:
        settings = {knob: slider.value for knob, slider in self._parameter_sliders.items()}
        try:
            return knobs.tuned(self._original, settings)
        except PipelineError as error:
            raise InvalidValueError(f"The sliders' values are not valid. {error}") from None

    def _position(self) -> dict[str, Any]:
        position = dict(self._channels)
        for letter, span in zip(self._view.axes, self._view.crop.box, strict=True):
            if letter != CHANNEL:
                slider = self._position_sliders.get(letter)
                start = span.start if slider is None else slider.value
                is_shown = letter in self._view.shown
                position[letter] = slice(start, start + len(span)) if is_shown else start
        return position

    def _on_move(self, _: object) -> None:
        self._set_readouts()
        with contextlib.suppress(Exception):  # The widget shows it, and `preview` raises it.
            self._refresh()

    def _refresh(self) -> None:
        """Show the preview for the sliders' values, or else dim the old one, say why and raise."""
        values, self._previewed = self._slider_values(), None
        self._message.value = "Filtering…"
        try:
            preview = self._show(self._tuned(), self._position())
            self._preview, self._png = preview, preview._repr_png_()
        except BaseException as error:  # An interrupt too leaves the old picture behind.
            text = f"{_described(error)} The dimmed picture is for earlier values."
            self._message.value = f'<span style="color:#d04437">{markup.escaped(text)}</span>'
            self._picture.value = _dimmed(self._png)
            raise
        self._previewed, self._message.value, self._picture.value = values, "", self._png


def _described(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "The preview was interrupted."
    is_ours = isinstance(error, PipelineError)
    return (str(error) if is_ours else f"{type(error).__name__}: {brief(error)}").rstrip(".") + "."


def _dimmed(png: bytes) -> bytes:
    """Make a picture translucent. A widget's layout has no opacity, so the pixels must carry it."""
    picture = PIL.Image.open(io.BytesIO(png)).convert("RGBA")
    picture.putalpha(80)
    return painting.png(picture)
