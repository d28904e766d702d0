"""The graphs behind `measure` and `peaks`, and their tables as users see them."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from pipeline.backends.objects.regions import Values
from pipeline.backends.objects.space import Space
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Selection, Shape, shape_of
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError, warn
from pipeline.formats.maps.georeference import GEO
from pipeline.graph import finding, matching, measuring, metadata
from pipeline.graph.building import with_crop, with_steps
from pipeline.graph.filter import Filter
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Applied, Node
from pipeline.graph.objects import inputs, sizes
from pipeline.graph.objects.measuring import (
    GROUP,
    LABEL,
    PIXELS,
    Columns,
    Measure,
    Summarising,
    intensities,
)
from pipeline.graph.objects.peaks import Plateaus
from pipeline.graph.objects.pieces import Results
from pipeline.graph.placement import Placement, position_of
from pipeline.graph.read import origin
from pipeline.steps import with_letters
from pipeline.steps.arithmetic import Astype, Calc, as_number
from pipeline.steps.footprints import RADIUS, ellipsoid
from pipeline.steps.morphology import Maximum
from pipeline.steps.objects import ObjectStep
from pipeline.steps.pointwise import Threshold
from pipeline.util.text import unused_name

Table = dict[str, Any]  # columns by name

# A file looks grey if it has so many values, and most fill less than this share of their boxes.
_GREY_LEVELS, _SCATTERED, _CHECKED_ROWS = 32, 0.02, 10_000


class TableJob(NamedTuple):
    root: Node  # its op is `Summarising`
    columns: Callable[[Any], Table]  # is given the value of that op's table
    unit: str


@dataclass(frozen=True, eq=False, repr=False)
class _Peaks(ObjectStep):
    """It is no step of a job, but its parameter is read like that of one."""

    kind = "peaks"

    min_distance: Annotated[Any, RADIUS]


def _root(op: Summarising, image: Node, *sources: Node) -> Node:
    """The plan lists the steps of `image`."""
    return dataclasses.replace(Node.of(op, *sources), applied=Applied((), (), image, {}))


def measure_job(image: Node, intensity: Node | None) -> TableJob:
    """Along an axis that only the intensities have, such as time, the labels are used again."""
    labels, spec = inputs.as_labels(image), image.spec
    axes, lengths, sources = spec.axes, dict(zip(spec.axes, spec.shape, strict=True)), [labels]
    if intensity:
        intensity = _under(image, intensity)
        sources.append(_as_computed(intensity))
        for letter, length in zip(intensity.spec.axes, intensity.spec.shape, strict=True):
            if letter != CHANNEL and length != 1:
                at, lengths[letter] = position_of(letter, axes), length
                axes = axes if letter in axes else axes[:at] + letter + axes[at:]
        spec = metadata.placed_like(spec, [intensity.spec])
    own = sizes.usual_space(spec)
    space = Space(
        tuple(map(lengths.__getitem__, axes)), tuple(axes.index(spec.axes[a]) for a in own.axes)
    )
    placed = Placement.of(spec, axes), Placement.of(intensity.spec, axes) if intensity else None
    op, frame = Measure(space, space.shape, *placed), _Frame.of(spec, axes, space)

    def columns(found: Columns) -> Table:
        pixels, letters = found.pop(PIXELS), {axis: axes[axis] for axis in space.axes}
        groups = (
            np.unravel_index(found.pop(GROUP), [space.shape[a] for a in space.others])
            if GROUP in found
            else ()
        )
        table = frame.groups(dict(zip(space.others, groups, strict=False)))
        table |= {"label": found.pop(LABEL), "pixels": pixels, "size": pixels * frame.volume}
        table |= frame.positions(
            {a: found.pop(("position", a)) / pixels for a in letters}, "centroid_"
        )
        for end in ("start", "stop"):
            table |= {f"{end}_{letter}": found.pop((end, a)) for a, letter in letters.items()}
        if not inputs.is_labels(spec) and origin(image).reader:
            _check_are_objects(table, "".join(letters.values()))
        return table | dict(_intensities(found, intensity.spec) if intensity else ())

    return TableJob(_root(op, image, *sources), columns, frame.scale.name)


def _under(labels: Node, intensity: Node) -> Node:
    """The intensities on the labels' grid. A label image may lie on just a part of its image."""
    own, whole = labels.spec, intensity.spec
    group, other = (origin(each).source.metadata.group for each in (labels, intensity))
    is_inside = bool(group and other and group.resolved().parent.parent == other.resolved())
    box = [range(length) for length in whole.shape]
    for axis, letter in enumerate(whole.axes if is_inside else ""):
        start = round(own.position.get(letter, 0) - whole.position.get(letter, 0), 6)
        part = box[axis][max(int(start), 0) :][: own.length(letter)]
        is_on_grid = start == part.start and own.spacing.get(letter) == whole.spacing.get(letter)
        is_shared = letter == CHANNEL or part == range(1)  # One plane can stand for them all.
        if is_on_grid and len(part) == own.length(letter) and not is_shared:
            box[axis] = part
    if shape_of((*box,)) != whole.shape:
        intensity = with_crop(intensity, Selection((*box,), (*range(len(box)),)))
    try:
        names = "the labels", "the intensity image"
        return matching.matched([labels, intensity], names, ignoring=CHANNEL)[1]
    except InvalidValueError as error:
        levels = " Or name a pyramid's level of the right size, such as PATH/1."
        raise InvalidValueError(f"{error}{levels * bool(group or other)}") from None


def _check_are_objects(table: Table, letters: str) -> None:
    """For a file that does not say whether it holds labels."""
    if table["label"].dtype == np.uint8 and set(table["label"]) == {inputs.WHITE}:
        raise InvalidValueError(
            "measure: the image has only the values 0 and 255, so it is taken to be a mask. Use "
            f"label or split first. {inputs.IF_LABELS}"
        )
    some = slice(None, None, len(table["label"]) // _CHECKED_ROWS + 1)
    sides = (table[f"stop_{a}"][some] - table[f"start_{a}"][some].astype(float) for a in letters)
    shares = table["pixels"][some] / math.prod(sides)
    if len(shares) >= _GREY_LEVELS and np.median(shares) < _SCATTERED:
        warn(
            "Most labels are scattered over the image, as the values of a grey image are. If it is "
            f"one, use threshold and label first. {inputs.IF_LABELS}"
        )


def _as_computed(image: Node) -> Node:
    """The values that `compute` would give, with NaN in the holes."""
    measuring.check_unpacked(image, "the intensity image")
    is_rounded = image.spec.unrounded is not None and image.spec.dtype.kind != "f"
    return with_nan_holes(with_steps(image, [Astype(image.spec.dtype)] * is_rounded))


def _intensities(found: Columns, spec: ImageSpec) -> Iterator[tuple[str, Array]]:
    count, taken = spec.length(CHANNEL), set[str]()
    for number, name in enumerate(spec.channels or [""] * count):
        values = Values(*(found.pop((field, number)) for field in Values._fields))
        taken.add(name := unused_name(name or str(number), taken))
        is_whole = spec.dtype.kind != "f" and spec.dtype.itemsize < 8 and values.counts.all()
        for kind, column in intensities(values).items():
            column = column.astype(spec.dtype) if is_whole and kind in ("min", "max") else column
            yield f"{kind}_{name}" if count > 1 else kind, column


def peaks_job(given: Node, min_distance: Any, threshold: Any) -> TableJob:
    step: Any = with_letters(_Peaks(min_distance), given.spec.axis_names)
    with step.prefix_errors():
        spec, space = (image := with_nan_holes(given)).spec, sizes.usual_space(given.spec)
        finding.measurements(spec, None, "have no peaks")
        measuring.check_unpacked(given, "the image")
        radii = sizes.radii_in_pixels(step, "min_distance", spec, space)
        if spec.passed.kind == "f" and not spec.holes:  # A NaN would hide the peaks around it.
            spec = (image := with_steps(image, [Calc("where(isnan(image), -inf, image)")])).spec
        window = Maximum(footprint=_window(radii, spec.shape), mode="nearest")
        sources = [image, Node.of(Filter.of(spec, [window]), image)]
        if threshold is not None:
            number = as_number(threshold)
            above = Calc(f"image > {number.value!r}") if number else Threshold(threshold)
            sources.append(with_steps(given, [above]))
    op = Plateaus(space, space.shape, radii, spec.axes, len(sources))
    frame = _Frame.of(given.spec, spec.axes, space)

    def columns(found: Results) -> Table:
        rows = found.values
        indices = np.unravel_index(rows["first"], spec.shape)
        centres = dict(zip(space.axes, rows["position"].T, strict=True))
        table = frame.groups({axis: indices[axis] for axis in space.others})
        table |= frame.positions(centres, "")
        table |= {f"index_{spec.axes[a]}": np.rint(at).astype(int) for a, at in centres.items()}
        return table | {"value": rows["value"].copy()}

    return TableJob(_root(op, given, *sources), columns, frame.scale.name)


def _window(radii: dict[int, float], shape: Shape) -> Array:
    """An ellipsoid that holds at least a pixel's neighbours."""
    ndim, most = len(shape), {axis: max(shape[axis] - 1, 1) for axis in radii}
    window = ellipsoid(radii, ndim, most)[0]
    window = np.pad(window, [(int(a in radii and n == 1),) * 2 for a, n in enumerate(window.shape)])
    window[tuple(slice(max(n // 2 - 1, 0), n // 2 + 2) for n in window.shape)] = True
    return window


class _Frame(NamedTuple):
    """Turns indices along `axes` into what a table says."""

    spec: ImageSpec
    axes: str
    space: Space
    scale: sizes.Scale  # by the axes of `spec`

    @classmethod
    def of(cls, spec: ImageSpec, axes: str, space: Space) -> "_Frame":
        return cls(spec, axes, space, sizes.Scale.of(spec, sizes.usual_space(spec)))

    @property
    def volume(self) -> float:
        return math.prod(self.scale.sizes.values())

    def groups(self, indices: dict[int, Array]) -> Table:
        table, names = {}, self.spec.channels
        for axis, own in indices.items():
            if self.space.shape[axis] > 1 and self.axes[axis] == CHANNEL:
                table["channel"] = np.array(names, object)[own] if all(names or [""]) else own
            elif self.space.shape[axis] > 1:
                table[self.axes[axis]] = own
        return table

    def positions(self, indices: dict[int, Array], prefix: str) -> Table:
        """With a unit, they count from the origin that the image's metadata gives."""
        spec, table = self.spec, {}
        by_letter = {self.axes[axis]: own for axis, own in indices.items()}
        for letter, own in by_letter.items():
            corner = spec.position.get(letter, 0) if self.scale.unit else 0
            table[prefix + letter] = (own + corner) * self.scale.sizes[spec.axes.index(letter)]
        if (geo := spec.metadata.extras.get(GEO)) and geo.transform:
            a, b, c, d, e, f = geo.transform
            column, row = (by_letter.get(letter, 0) + 0.5 for letter in "xy")
            table |= {"map_x": a * column + b * row + c, "map_y": d * column + e * row + f}
        return table
