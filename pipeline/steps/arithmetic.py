"""Steps that compute each pixel from the same pixel of one or more images."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core import expressions
from pipeline.core.dtypes import supported
from pipeline.core.expressions import Call, Expression, Name, Number
from pipeline.errors import InvalidValueError
from pipeline.steps.expression_text import parse
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import CURRENT, GraphStep, Step
from pipeline.util import values

_MOST_VALUES = 10_000
_parsed = functools.lru_cache(maxsize=256)(parse)


def as_number(value: object) -> Number | None:
    """Return the number that `value` is or spells. An integer stays exact."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    exact = int(value) if isinstance(value, bool) else values.as_int(value, max_digits=20)
    number = values.as_float(value) if exact is None else exact
    return None if number is None else Number(number)


def _expression(value: object, name: str) -> str:
    return expressions.text(_parsed(values.text(value, name), name))


def _operand(value: Any, name: str) -> Any:
    """Parse a number or an expression. An image or an array is left for `Image` to open."""
    if number := as_number(value):
        return number.value
    return _expression(value, name) if isinstance(value, str) else value


def _numbers(value: Any, name: str) -> tuple[float, ...]:
    if isinstance(value, str):
        value = value.strip("()").split(",")
    items = sorted(value) if isinstance(value, set | frozenset) else value
    items = items if values.is_sequence(items) else [items]
    if not 0 < len(items) <= _MOST_VALUES:
        raise InvalidValueError(f"{name} must have 1 to {_MOST_VALUES:,} numbers.")
    return tuple((as_number(n) or Number(values.any_number(n, name))).value for n in items)


class Formula(GraphStep):
    """A step that is an expression of the current image and of others."""

    takes_channels = True

    @abc.abstractmethod
    def tree(self) -> Expression:
        """Return the expression."""

    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.name for each in expressions.names(self.tree())))

    def renamed(self, names: Mapping[str, str]) -> Step:
        used = expressions.names(tree := self.tree())
        new = {n: dataclasses.replace(n, name=names[n.name]) for n in used if n.name in names}
        text = expressions.text(expressions.substituted(tree, new))
        return Calc(text, channels=self.channels)


@dataclass(frozen=True, eq=False, repr=False)
class Calc(Formula):
    """Compute an expression for each pixel, such as (image - dark) / flat.

    Arithmetic gives floats, and never wraps or clips. A comparison gives a mask of 0 and 1. Images
    are matched by the names of their axes, so a 2-D frame applies to every plane of a volume.

    Parameters
    ----------
    expression : str
        It may use `image` for the current image, the names of its channels, and the names of other
        images. A channel with an awkward name is written image["Alexa 488"] or image[0].

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> row = pl.open(np.array([1, 4, 9], "uint8"))
    >>> row.calc("sqrt(image) - 2").compute()
    array([-1.,  0.,  1.], dtype=float32)
    """

    expression: Annotated[str, _expression]

    def tree(self) -> Expression:
        return _parsed(self.expression, "calc: expression")


@dataclass(frozen=True, eq=False, repr=False)
class Where(Formula):
    """Keep the pixels where a mask is set, and replace the others.

    Parameters
    ----------
    mask : Image, array or str
        The pixels to keep. As text it is an expression, such as "image > 100" or an image's name.
    other : float, Image, array or str, optional
        What the other pixels become. By default they become holes.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> row = pl.open(np.array([1, 4, 9], "uint8"))
    >>> row.where(row > 2, 0).compute()
    array([0, 4, 9], dtype=uint8)
    """

    mask: Annotated[Any, _operand]
    other: Annotated[Any, _operand] = None

    def _operands(self) -> dict[str, Any]:
        return {"mask": self.mask} | ({} if self.other is None else {"other": self.other})

    def named(self) -> tuple[Step, dict[str, Any]]:
        given = {k: v for k, v in self._operands().items() if not isinstance(v, str | int | float)}
        return self.renamed({}) if given else self, given

    def tree(self) -> Expression:
        mask, *other = (
            _parsed(value, name) if isinstance(value, str) else as_number(value) or Name(name)
            for name, value in self._operands().items()
        )
        return Call("where", (mask, Name(CURRENT), *other))


@dataclass(frozen=True, eq=False, repr=False)
class Isin(Formula):
    """Make a mask that is 1 where a pixel has one of some values, such as the classes of clouds.

    Parameters
    ----------
    values : sequence of float
        The values to look for.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.array([3, 4, 8, 9], "uint8")).isin([3, 8]).compute()
    array([1, 0, 1, 0], dtype=uint8)
    """

    values: Annotated[Any, _numbers]

    def tree(self) -> Expression:
        return Call("isin", (Name(CURRENT), *map(Number, self.values)))


@dataclass(frozen=True, eq=False, repr=False)
class Astype(GraphStep):
    """Round and clip the values to a dtype at this point. They are never rescaled.

    Parameters
    ----------
    dtype : dtype
        An integer or a float type, such as "uint8".

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.array([-3.0, 1.6, 300.0])).astype("uint8").compute()
    array([  0,   2, 255], dtype=uint8)
    """

    dtype: Annotated[DTypeLike, supported]


class ArithmeticMethods(Chain):
    calc = method(Calc)
    where = method(Where)
    isin = method(Isin)
    astype = method(Astype)
