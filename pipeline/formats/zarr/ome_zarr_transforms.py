"""Evaluate OME-Zarr's coordinate transformations, as far as they keep the pixels on a grid."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.errors import InvalidValueError
from pipeline.formats.zarr.ome_zarr_groups import Document, mapping, sequence
from pipeline.storage import Folder, zarr_metadata
from pipeline.storage.places import inside
from pipeline.util.values import shown

_MOST_NUMBERS = 2**16  # in an array of parameters, or in one of its chunks
_ROUNDING = 1e-12  # such as the cosine of a right angle


class UnusableError(InvalidValueError):
    """A transformation is unknown or malformed, or is more than a scale and a translation."""


class Placement(NamedTuple):
    """A transformation that takes the input's axis i to the output's axis `order[i]`.

    The scale and the translation are in the input's order. An unknown translation is NaN.
    """

    order: tuple[int, ...]
    scale: Array
    shift: Array

    def then(self, other: "Placement") -> "Placement":
        order = tuple(other.order[axis] for axis in self.order)
        scale, shift = np.take(other.scale, self.order), np.take(other.shift, self.order)
        return Placement(order, self.scale * scale, self.shift * scale + shift)

    def inverse(self) -> "Placement":
        order = np.argsort(self.order)
        return Placement(
            tuple(order.tolist()), 1 / self.scale[order], -(self.shift / self.scale)[order]
        )

    def stated(self) -> list[Document]:
        """Return the scale and the translation as version 0.4 states them."""
        steps = [{"type": "scale", "scale": self.scale.tolist()}]
        if not np.isfinite(self.shift).all():
            return [*steps, {"type": "translation"}]
        if self.shift.any():
            steps.append({"type": "translation", "translation": self.shift.tolist()})
        return steps


def identity(ndim: int) -> Placement:
    return Placement(tuple(range(ndim)), np.ones(ndim), np.zeros(ndim))


def placement(steps: list[Any], ndim: int, group: Folder) -> Placement:
    """Compose transformations in their order. Parameters may be stored in arrays in `group`."""
    total = identity(ndim)
    for step in map(mapping, steps):
        try:
            total = total.then(_one(step, ndim, group))
        except UnusableError:
            raise
        except (LookupError, TypeError, ValueError):
            raise UnusableError(f"{named(step)} lacks valid parameters for {ndim} axes") from None
    return total


def _one(step: Document, ndim: int, group: Folder) -> Placement:
    plain = identity(ndim)
    match kind_of(step):
        case "identity":
            return plain
        case "sequence":
            return placement(step["transformations"], ndim, group)
        case "bijection":
            return placement([step["forward"]], ndim, group)
        case "translation":  # It has no bearing on the size of a pixel.
            with contextlib.suppress(LookupError, TypeError, ValueError):
                return plain._replace(shift=_parameters(step, (ndim,), group))
            return plain._replace(shift=np.full(ndim, math.nan))
        case "scale":
            matrix = np.diag(_parameters(step, (ndim,), group))
        case "mapAxis":
            matrix = np.eye(ndim)[_indices(step["mapAxis"], ndim)]
        case "rotation":
            matrix = _parameters(step, (ndim, ndim), group)
        case "affine":
            both = _parameters(step, (ndim, ndim + 1), group)
            return _aligned(step, both[:, :-1]).then(plain._replace(shift=both[:, -1]))
        case "byDimension":
            return _by_dimension(step, ndim, group)
        case _:
            raise UnusableError(f"{named(step)} is of a type that is not read")
    return _aligned(step, matrix)


def _aligned(step: Document, matrix: Array) -> Placement:
    """Return what a matrix does, if it only reorders the axes and stretches them."""
    used = abs(matrix) > _ROUNDING * abs(matrix).max(axis=0)
    order = used.argmax(axis=0)
    scale = matrix[order, range(len(order))]
    if (used.sum(axis=0) > 1).any():
        raise UnusableError(f"{named(step)} turns or shears the pixels")
    if (scale <= 0).any() or len(set(order)) < len(order):
        raise UnusableError(f"{named(step)} mirrors or collapses an axis")
    return Placement(tuple(order.tolist()), scale, np.zeros(len(order)))


def _by_dimension(step: Document, ndim: int, group: Folder) -> Placement:
    inputs, outputs, scale, shift = [], [], [], []
    for part in map(mapping, step["transformations"]):
        # The drafts spell these keys differently, and put them in the transformation itself.
        own, to = (part.get(f"{end}Axes") or part[f"{end}_axes"] for end in ("input", "output"))
        found = placement([part.get("transformation", part)], len(own), group)
        inputs += own
        outputs += [to[axis] for axis in found.order]
        scale += found.scale.tolist()
        shift += found.shift.tolist()
    at = np.argsort(_indices(inputs, ndim))
    order = np.take(_indices(outputs, ndim), at)
    return Placement(tuple(order.tolist()), np.take(scale, at), np.take(shift, at))


def _indices(stated: list[int], ndim: int) -> list[int]:
    if sorted(stated) != list(range(ndim)):
        raise ValueError("each axis must be named once")
    return list(map(int, stated))


def _parameters(step: Document, shape: tuple[int, ...], group: Folder) -> Array:
    stated = step.get(kind_of(step))
    if stated is None:
        stated = _stored(inside(group, step["path"]))
    found = np.array(stated, float)
    if found.shape != shape or not np.isfinite(found).all():
        raise ValueError("wrong parameters")
    return found


def _stored(folder: Folder) -> Any:
    from pipeline.storage.zarr_limits import bounded

    try:
        array = zarr_metadata.open_array(folder)
        if max(array.size, math.prod(array.shards or array.chunks)) <= _MOST_NUMBERS:
            return bounded(array, folder)[...]
    except OSError:  # Another attempt may succeed, so this must not count as a malformed array.
        raise
    except Exception as error:
        raise ValueError("no array of parameters") from error
    return None


def kind_of(step: Document) -> str:
    """Return a transformation's type. Some writers leave it out where the parameters show it."""
    return str(step.get("type") or next((k for k in ("scale", "translation") if k in step), None))


def named(step: Document) -> str:
    name = f" named {shown(step['name'])}" if step.get("name") else ""
    return f"the transformation {shown(kind_of(step))}{name}"


def parameter_paths(stated: object) -> Iterator[str]:
    """Yield the paths of the arrays that transformations refer to, at any depth."""
    if "type" in (step := mapping(stated)) and "path" in step:
        yield str(step["path"])
    for each in (*step.values(), *sequence(stated)):
        yield from parameter_paths(each)
