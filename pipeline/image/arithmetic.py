"""Python's operators and NumPy's ufuncs on an `Image`. All are lazy."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from pipeline.core.expressions import FUNCTIONS, Call, Expression, Name
from pipeline.errors import InvalidTypeError, InvalidValueError
from pipeline.graph import Node, operators
from pipeline.image.base import ImageBase, is_operand
from pipeline.steps.arithmetic import Calc, as_number
from pipeline.util.values import shown


def _operator(function: str, *, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Arithmetic", *others: Any) -> Any:
        return self._calling(function, *((*others, self) if is_reflected else (self, *others)))

    return method


def _both_ways(function: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(function), _operator(function, is_reflected=True)


class Arithmetic(ImageBase):
    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("absolute"), _operator("invert")
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise InvalidValueError(
            "An image is neither true nor false. Join masks with & and |, as in (a > 0) & (a < 5)."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":  # such as the reduction behind np.max
            arrays = (np.asarray(each) if isinstance(each, ImageBase) else each for each in inputs)
            return getattr(ufunc, method)(*arrays, **options)
        if ufunc.__name__ not in FUNCTIONS or options:
            what = f"with {shown(list(options))}" if options else "lazily"
            raise InvalidTypeError(
                f"np.{ufunc.__name__} cannot be applied to an image {what}. Use map, or compute "
                "the image first."
            )
        return self._calling(ufunc.__name__, *inputs)

    def _calling(self, function: str, *operands: Any) -> Any:
        arguments, nodes = list[Expression](), dict[str, Node]()
        for place, operand in enumerate(operands):
            if not isinstance(operand, str) and (number := as_number(operand)):
                arguments.append(number)
            elif is_operand(operand):
                nodes[name := f"operand_{place}"] = self._node_of(operand)
                arguments.append(Name(name))
            else:
                return NotImplemented
        own = {name: node for name, node in nodes.items() if node is self._node}
        return type(self)(operators.combined(Call(function, tuple(arguments)), own | nodes))

    def calc(self, expression: str, *, channels: Any = None, **images: Any) -> Self:
        """Compute an expression for each pixel, such as "(image - dark) / flat".

        Operators and NumPy's ufuncs do the same, as in `np.sqrt(image - dark)`. Arithmetic gives
        floats, and never wraps or clips. A comparison gives a mask of 0 and 1. Images are matched
        by the names of their axes, so a 2-D frame applies to every plane of a volume.

        Parameters
        ----------
        expression : str
            It may use `image` for this image, the names of its channels, and those of `images`. A
            channel with an awkward name is written image["Alexa 488"] or image[0].
        channels : int, str or sequence of them, optional
            The channels to change, by index or name. The default is every channel but alpha.
        **images : Image or array, optional
            Further images, by the names that the expression has for them.

        Returns
        -------
        Image
            A new image with this step added. Nothing runs until `compute` or `save`.

        Examples
        --------
        >>> import numpy as np, pipeline as pl
        >>> raw = pl.open(np.array([[10, 30], [50, 70]], "uint8"))
        >>> raw.calc("(image - 10) / flat", flat=np.array([1, 2])).compute()
        array([[ 0., 10.],
               [40., 30.]])
        """
        step = Calc.from_keywords({"expression": expression, "channels": channels})
        return self._with([step], self._named(images))
