"""Plan the one launch that evaluates an expression."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.backends.cuda.kernel import Kernel, Launch, Table, Types, _ctype, by_value
from pipeline.backends.expression_program import Instruction, Program
from pipeline.backends.strides import merged_axes
from pipeline.core.dtypes import FLOAT32
from pipeline.core.geometry import Shape, ceil_div

_THREADS = 256
_WARP = 32
_MOST_WORDS = 480  # a kernel's arguments may take 4 kB in all
_LARGE_FRAME = 2**20  # pixels; a smaller frame stays in the cache from one plane to the next


class View(NamedTuple):
    """An operand on the GPU, broadcast to the result's shape."""

    address: int
    strides: Shape  # in bytes


def plan(program: Program, shape: Shape, views: Sequence[View]) -> Launch:
    """Return the launch for a result that is not empty. expression.cu explains its arguments."""
    lengths, *strides = zip(*merged_axes(shape, *(view.strides for view in views)), strict=True)
    words = list(lengths)
    for view, own in zip(views, strides, strict=True):
        words += [view.address, *own]
    words += [int(_as_words(constant)[0]) for constant in program.constants]
    tables = [_as_words(table) for table in program.tables]
    for slot, values in enumerate(program.tables):
        words += [sum(map(len, tables[:slot])), len(values)]

    # A thread takes enough pixels to keep the memory busy, if the kernel then stays small.
    pixels = max(1, min(16, 24 // len(views), 256 // len(program.instructions)))
    lanes = ceil_div(lengths[-1], pixels)
    if lanes > _THREADS:
        lanes = ceil_div(lanes, _WARP) * _WARP
    threads = math.prod(lengths[:-1]) * lanes
    shares_a_frame = math.prod(lengths[1:]) >= _LARGE_FRAME and any(not s[0] for s in strides)
    planes = lengths[0] if shares_a_frame else 1
    blocks = ceil_div(threads, _THREADS * planes) * planes
    is_large = blocks * _THREADS * pixels >= 2**32
    return Launch.of(
        _kernel(program.instructions, len(lengths), pixels, len(words), is_large),
        blocks,
        Table(np.concatenate(tables)) if tables else np.uint64(0),
        np.int64(threads),
        np.int64(lanes),
        np.uint32(planes),
        by_value(words) if len(words) <= _MOST_WORDS else Table(np.array(words, np.int64)),
    )


def _as_words(values: np.ndarray | np.generic) -> np.ndarray:
    data = values.tobytes()
    return np.frombuffer(data + bytes(-len(data) % 8), np.int64)


@functools.lru_cache(maxsize=64)
def _kernel(
    instructions: tuple[Instruction, ...], axes: int, pixels: int, words: int, is_large: bool
) -> Kernel:
    operands = [each for each in instructions if each.function == "operand"]
    defines = (
        ("AXES", axes),
        ("PIXELS", pixels),
        ("Count", "u64" if is_large else "u32"),
        ("WORDS", words if words <= _MOST_WORDS else 0),
        ("OPERANDS", len(operands)),
        ("CONSTANTS", sum(each.function == "constant" for each in instructions)),
        ("EACH_OPERAND(DO)", " ".join(f"DO({o.slot}, {_ctype(o.dtype)})" for o in operands)),
        ("INSTRUCTIONS", " ".join(map(_statement, range(len(instructions)), instructions))),
        ("RESULT", f"r{len(instructions) - 1}"),
    )
    result = instructions[-1].dtype
    types = Types(operands[0].dtype, FLOAT32, FLOAT32, result, result)
    return Kernel("expression", f"{axes}d", types, _THREADS, defines)


def _statement(position: int, instruction: Instruction) -> str:
    function, dtype, positions, slot = instruction
    ctype, arguments = _ctype(dtype), ", ".join(f"r{at}" for at in positions)
    value = {
        "operand": f"pixel.operand{slot}",
        "constant": f"constant<{ctype}>(words, {slot})",
        "convert": f"convert<{ctype}>({arguments})",
        "isin": f"isin({arguments}, tables, words, {slot})",
    }.get(function, f"np_{function}({arguments})")
    return f"const {ctype} r{position} = {value};"
