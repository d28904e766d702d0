"""The op for `deconvolve`. It does all the iterations on a tile, or one round of a loop."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.backends.deconvolution import Model, deconvolved
from pipeline.core.axes import CHANNEL
from pipeline.core.chain import with_halo
from pipeline.core.dtypes import Array, DType, namespace, working_float
from pipeline.core.geometry import Box, Shape, shape_of, size_of, slices, within
from pipeline.core.primitives import Sweeps
from pipeline.core.spec import ImageSpec
from pipeline.graph import finding, results
from pipeline.graph.blank import Blank
from pipeline.graph.filter import named_channels
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.metadata import packing
from pipeline.graph.node import Node, Op
from pipeline.graph.read import origin
from pipeline.steps import deconvolution, with_letters

_EFFORT = 6  # of one iteration
_ENOUGH_WIENER_BUTTERWORTH = 3  # iterations


@dataclass(frozen=True, eq=False)
class Deconvolve(Op):
    """Its input is the data. As a round of a loop, it has the estimate so far as a second one."""

    models: tuple[Model | None, ...]  # for each channel; one with None keeps its values
    shape: Shape
    axes: str
    work: DType
    iterations: int
    radii: int  # the halo's depth in radii of the PSF. Two for each iteration make it exact.
    depth: int | None = None  # this and `checkpoint` override the planner's choices
    checkpoint: int | None = None
    is_round: bool = False
    has_estimate: bool = False  # The first round has none, and starts from the data.
    remarks: tuple[str, ...] = ()
    takes_samples = False
    is_reproducible = False
    takes_whole_tiles = True

    @cached_property
    def _reach(self) -> Shape:
        reaches = (model.reach for model in self.models if model)
        return tuple(map(max, zip(*reaches, strict=True)))

    @cached_property
    def halo(self) -> Mapping[str, int]:
        axes = zip(self.axes, self._reach, self.shape, strict=True)
        return {a: min(math.ceil(reach * self.radii / 2), length) for a, reach, length in axes}

    @property
    def effort(self) -> float:
        return _EFFORT * max(self.iterations, 1)

    @property
    def is_exact(self) -> bool:
        """Whether the halo holds all that the iterations depend on."""
        exact = dataclasses.replace(self, radii=2 * self.iterations)
        return self.halo == exact.halo

    @property
    def notes(self) -> tuple[str, ...]:
        return self.remarks

    @property
    def sweeps(self) -> Sweeps:
        """Its iterations, as the loop that `iterate` uses sees them."""
        widest = max(filter(None, self.models), key=lambda model: model.psf.size)
        blurs = widest.forward, widest.backward
        return Sweeps(blurs, self.shape, self.iterations, None, False, self.depth, self.checkpoint)

    def one_round(self, depth: int) -> "Deconvolve":
        own = dataclasses.replace(self, iterations=depth, radii=2 * depth)
        return dataclasses.replace(own, is_round=True, has_estimate=True)

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        spec, changed = inputs[0], [c for c, model in enumerate(self.models) if model]
        channels = [
            results.measured(self.work) if model else own
            for model, own in zip(self.models, spec.content.channels, strict=True)
        ]
        effect = "unknown" if any(m and m.background for m in self.models) else "overshoot"
        return results.computed(spec, [spec], channels, self.work, effect, changed=changed)

    def required(self, box: Box) -> tuple[Box, ...]:
        held = tuple(map(with_halo, box, self.halo.values(), self.shape, [False] * len(box)))
        estimate = held if self.has_estimate else (range(0),) * len(box)
        return (held, estimate) if self.is_round else (held,)

    def underlying(self, box: Box) -> tuple[Box, ...]:
        return (box,) * (1 + self.is_round)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        block, want = inputs[0], within(box, self.required(box)[0])
        xp, axis, changes = namespace(block), self.axes.find(CHANNEL), []
        result = None
        for index, channel in enumerate(box[axis] if axis >= 0 else [0]):
            own = (*[slice(None)] * axis, slice(index, index + 1)) if axis >= 0 else ()
            part = tuple(range(1) if at == axis else span for at, span in enumerate(want))
            if model := self.models[channel]:
                start = inputs[1][own] if self.has_estimate else None
                values, more = deconvolved(
                    model, block[own], start, part, self.iterations, self.work
                )
                changes.append(more)
            else:
                values = block[own][slices(part)]
            if model and values.shape == block.shape:
                result = values
            else:
                result = xp.empty(shape_of(box), self.work) if result is None else result
                result[own] = values
            del values
        largest = xp.stack(changes).max(axis=0).tolist() if changes and self.is_round else ()
        return result, Counts(changes=tuple(largest))

    def memory(self, box: Box, device: Device) -> int:
        held = shape_of(self.required(box)[0])
        one = tuple(1 if a == CHANNEL else n for a, n in zip(self.axes, held, strict=True))
        most = max(model.memory(one, self.work, device) for model in self.models if model)
        # With one channel, the result takes the place of arrays that are no longer needed.
        return most + size_of(box) * self.work.itemsize * (one != held)

    def on_blank(self, blank: Blank, device: Device) -> Blank | None:
        is_dark = blank.value == 0 and all(m is None or m.background >= 0 for m in self.models)
        return Blank.constant(0, self.work, self.shape) if is_dark else None


def build(step: deconvolution.Deconvolve, image: Node, others: Mapping[str, Node]) -> Node:
    spec = (image := with_nan_holes(image)).spec
    lettered = with_letters(step, spec.axis_names)
    assert isinstance(lettered, deconvolution.Deconvolve)
    count = len(spec.content.channels)
    chosen = named_channels(step, spec)
    finding.measurements(spec, chosen, "cannot be deconvolved")
    if origin(image).options.unpack is None:
        packing.check_unpacked(spec, "it")
    models: list[Model | None] = [None] * count
    notes: dict[str, list[int]] = {}
    for channel in chosen:
        psf, back, own = lettered.projectors(channel, chosen, spec)
        model = Model(psf, back, step.background_of(channel, chosen, count))
        models[channel] = next((each for each in models if each and each.equals(model)), model)
        for note in own:
            notes.setdefault(note, []).append(channel)
    remarks = [
        note if len(where) == len(chosen) else f"Channel {', '.join(map(str, where))}: {note}"
        for note, where in notes.items()
    ]
    if step.method == "wiener-butterworth" and step.iterations > _ENOUGH_WIENER_BUTTERWORTH:
        remarks.append("Wiener-Butterworth needs only 1 or 2 iterations. More amplify the noise.")
    work = working_float(np.result_type(spec.passed, spec.content.work))
    what = tuple(models), spec.shape, spec.axes, work, step.iterations, 2 * step.iterations
    return Node.of(Deconvolve(*what, step.depth, step.checkpoint, remarks=(*remarks,)), image)
