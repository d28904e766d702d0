"""The graph behind `peaks`, and its table as users see it."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Shape
from pipeline.graph import finding, measuring
from pipeline.graph.building import with_steps
from pipeline.graph.filter import Filter
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.node import Node
from pipeline.graph.objects import sizes
from pipeline.graph.objects.peaks import Plateaus
from pipeline.graph.objects.pieces import Results
from pipeline.graph.objects.tables import Frame, Table, TableJob, root_of
from pipeline.steps import with_letters
from pipeline.steps.arithmetic import Calc, as_number
from pipeline.steps.footprints import RADIUS, ellipsoid
from pipeline.steps.morphology import Maximum
from pipeline.steps.objects import ObjectStep
from pipeline.steps.pointwise import Threshold


@dataclass(frozen=True, eq=False, repr=False)
class _Peaks(ObjectStep):
    """It is no step of a job, but its parameter is read like that of one."""

    kind = "peaks"

    min_distance: Annotated[Any, RADIUS]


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
    frame = Frame.of(given.spec, spec.axes, space)

    def columns(found: Results) -> Table:
        rows = found.values
        indices = np.unravel_index(rows["first"], spec.shape)
        centres = dict(zip(space.axes, rows["position"].T, strict=True))
        table = frame.groups({axis: indices[axis] for axis in space.others})
        table |= frame.positions(centres, "")
        table |= {f"index_{spec.axes[a]}": np.rint(at).astype(int) for a, at in centres.items()}
        return table | {"value": rows["value"].copy()}

    return TableJob(root_of(op, given, *sources), columns, frame.scale.name)


def _window(radii: dict[int, float], shape: Shape) -> Array:
    """An ellipsoid that holds at least a pixel's neighbours."""
    ndim, most = len(shape), {axis: max(shape[axis] - 1, 1) for axis in radii}
    window = ellipsoid(radii, ndim, most)[0]
    window = np.pad(window, [(int(a in radii and n == 1),) * 2 for a, n in enumerate(window.shape)])
    window[tuple(slice(max(n // 2 - 1, 0), n // 2 + 2) for n in window.shape)] = True
    return window
