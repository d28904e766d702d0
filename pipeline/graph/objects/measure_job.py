"""The graph behind `measure`, and its table as users see it."""

import math
from collections.abc import Iterator

import numpy as np

from pipeline.backends.objects.regions import Values
from pipeline.backends.objects.space import Space
from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Selection, shape_of
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError, warn
from pipeline.graph import matching, measuring, metadata
from pipeline.graph.building import with_crop, with_steps
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Node
from pipeline.graph.objects import inputs, sizes
from pipeline.graph.objects.measuring import (
    GROUP,
    LABEL,
    PIXELS,
    Columns,
    Measure,
    intensities,
)
from pipeline.graph.objects.tables import Frame, Table, TableJob, root_of
from pipeline.graph.placement import Placement, position_of
from pipeline.graph.read import origin
from pipeline.steps.arithmetic import Astype
from pipeline.util.text import encodable, unused_name

# A file looks grey if it has so many values, and most fill less than this share of their boxes.
_GREY_LEVELS, _SCATTERED, _CHECKED_ROWS = 32, 0.02, 10_000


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
    own = (axes.index(spec.axes[axis]) for axis in sizes.usual_space(spec).axes)
    space = Space(tuple(lengths[letter] for letter in axes), tuple(own))
    placed = Placement.of(spec, axes), Placement.of(intensity.spec, axes) if intensity else None
    op, frame = Measure(space, space.shape, *placed), Frame.of(spec, axes, space)

    def columns(found: Columns) -> Table:
        pixels, letters = found.pop(PIXELS), {axis: axes[axis] for axis in space.axes}
        counts = [space.shape[axis] for axis in space.others]
        groups = np.unravel_index(found.pop(GROUP), counts) if GROUP in found else ()
        table = frame.groups(dict(zip(space.others, groups, strict=False)))
        table |= {"label": found.pop(LABEL), "pixels": pixels, "size": pixels * frame.volume}
        centres = {axis: found.pop(("position", axis)) / pixels for axis in letters}
        table |= frame.positions(centres, "centroid_")
        for end in ("start", "stop"):
            table |= {f"{end}_{letter}": found.pop((end, a)) for a, letter in letters.items()}
        if not inputs.is_labels(spec) and origin(image).reader:
            _check_are_objects(table, "".join(letters.values()))
        return table | dict(_intensities(found, intensity.spec) if intensity else ())

    return TableJob(root_of(op, image, *sources), columns, frame.scale.name)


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
    for number, name in enumerate(encodable(spec.channels) or [""] * count):
        values = Values(*(found.pop((field, number)) for field in Values._fields))
        taken.add(name := unused_name(name or str(number), taken))
        is_whole = spec.dtype.kind != "f" and spec.dtype.itemsize < 8 and values.counts.all()
        for kind, column in intensities(values).items():
            column = column.astype(spec.dtype) if is_whole and kind in ("min", "max") else column
            yield f"{kind}_{name}" if count > 1 else kind, column
