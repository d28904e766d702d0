"""The op for arithmetic between images. A whole expression is one kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.backends import Counts, Device
from pipeline.backends.expressions import evaluate
from pipeline.backends.losses import check_exact_as_floats
from pipeline.core import expressions
from pipeline.core.axes import CHANNEL
from pipeline.core.content import Channel
from pipeline.core.dtypes import Array, DType, is_wide, namespace, working_float
from pipeline.core.expression_types import Typed, may_fill_holes, may_have_holes, result_of
from pipeline.core.expressions import Call, Expression, Name, Number
from pipeline.core.geometry import Box, shape_of, size_of
from pipeline.core.holes import held
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError, suggest
from pipeline.graph import alpha, metadata, results
from pipeline.graph.filter import chosen_channels
from pipeline.graph.holes import with_nan_holes
from pipeline.graph.matching import covering, matched
from pipeline.graph.metadata import packing
from pipeline.graph.node import Node, Op
from pipeline.graph.placement import Placement
from pipeline.graph.read import origin
from pipeline.graph.selecting import with_channel
from pipeline.steps.arithmetic import Formula
from pipeline.steps.step import CURRENT


@dataclass(frozen=True, eq=False)
class Kernel:
    """An expression with the types of its operands. The first operand is the op's main input."""

    tree: Expression
    operands: Mapping[Name, Channel]
    typed: Typed
    work: DType
    passed: DType  # the dtype of its result
    has_holes: bool
    channel_axis: int | None
    chosen: tuple[int, ...] | None  # the channels that it changes, if not all

    @classmethod
    def of(
        cls,
        tree: Expression,
        specs: Mapping[Name, ImageSpec],
        axes: str,
        chosen: tuple[int, ...] | None,
        constants: Mapping[Name, Channel] | None = None,
    ) -> "Kernel":
        operands = {name: _as_operand(spec, chosen) for name, spec in specs.items()}
        operands |= constants or {}
        # A mask is exact in any float, so the dtype that it was made from does not count.
        floats = [s.content.work for name, s in specs.items() if operands[name].kind != "mask"]
        work = working_float(np.result_type(np.uint8, *floats, *(s.passed for s in specs.values())))
        has_nodata = results.nodata_of(next(iter(specs.values()))) is not None
        typed = result_of(tree, operands, work, has_nodata=has_nodata)
        has_holes = typed.makes_holes or any(spec.holes for spec in specs.values())
        is_unrounded = typed.channel.kind == "intensity" and any(
            spec.passed.kind == "f" and operands[name].kind != "mask"
            for name, spec in specs.items()
        )
        passed = work if has_holes or is_unrounded or chosen else typed.channel.dtype
        axis = axes.index(CHANNEL) if chosen else None
        return cls(tree, operands, typed, work, passed, has_holes, axis, chosen)

    @cached_property
    def _choices(self) -> list[Name]:
        """The operands whose values it may take as they are."""
        return [each for each in expressions.branches(self.tree) if isinstance(each, Name)]

    @cached_property
    def checked(self) -> list[Name]:
        """The operands whose 64-bit integers it should keep, but has to pass on as floats."""
        kept = [
            n for n in self._choices if self.typed.selected or self.operands[n].kind == "labels"
        ]
        kept += list(self.operands)[: bool(self.chosen)]
        return [n for n in kept if self.passed.kind == "f" and is_wide(self.operands[n].dtype)]

    def infer(self, spec: ImageSpec, inputs: Sequence[ImageSpec]) -> ImageSpec:
        """The result's spec, given `spec` with its geometry and the main input's channels."""
        typed, old = self.typed, spec.content.channels
        channels = [
            typed.channel if self.chosen is None or number in self.chosen else channel
            for number, channel in enumerate(old)
        ]
        specs = dict(zip(self.operands, inputs, strict=False))
        source = specs.get(typed.selected or Name(""))
        effect = "threshold" if typed.channel.kind == "mask" else "unknown"
        nodata = results.nodata_of(source) if source else None
        if any(
            isinstance(e, Number) and e.value == nodata for e in expressions.branches(self.tree)
        ):
            nodata = None  # The expression gives that value to valid pixels.
        chosen = (specs[name] for name in self._choices)
        is_alike = source is inputs[0] and len({packing.declared(each) for each in chosen}) == 1
        holed = {name for name, each in specs.items() if each.holes}
        is_filled = not (spec.alpha or self.chosen or may_have_holes(self.tree, holed))
        return results.computed(
            spec,
            [] if is_filled else inputs,
            channels,
            self.passed,
            "selection" if is_alike else effect,
            nodata=nodata,
            makes_holes=typed.makes_holes and not is_filled,
            changed=self.chosen,
        )

    def run(self, box: Box, arrays: Sequence[Array]) -> Array:
        """`arrays` are the operands in order, with the result's axes."""
        named, xp = dict(zip(self.operands, arrays, strict=True)), namespace(arrays[0])
        for name in self.checked:
            check_exact_as_floats(named[name])
        types = self.operands, self.work, self.passed
        result = evaluate(self.tree, named, *types, has_holes=self.has_holes)
        if self.chosen and (axis := self.channel_axis) is not None:
            old = xp.broadcast_to(arrays[0], shape_of(box))
            for index in (n for n, channel in enumerate(box[axis]) if channel not in self.chosen):
                place = (*(slice(None),) * axis, slice(index, index + 1))
                result[place] = old[place]
        return result


def _as_operand(spec: ImageSpec, chosen: tuple[int, ...] | None) -> Channel:
    channels = spec.content.channels
    if chosen and len(channels) > max(chosen):
        channels = tuple(channels[number] for number in chosen)
    return results.merged(channels)._replace(dtype=spec.content._replace(channels=channels).dtype)


@dataclass(frozen=True, eq=False)
class Calc(Op):
    kernel: Kernel
    placements: tuple[Placement, ...]  # of each input

    @property
    def is_reproducible(self) -> bool:
        return self.kernel.typed.is_reproducible

    @property
    def takes_samples(self) -> bool:
        return not self.kernel.checked

    @property
    def keeps_grid(self) -> bool:
        """The main input may lack an axis, or be broadcast along one."""
        first, *others = self.placements
        lengths = dict(zip(first.axes, first.shape, strict=True))
        return first.axes == first.result_axes and all(
            length <= lengths.get(letter, 1)
            for each in others
            for letter, length in zip(each.axes, each.shape, strict=True)
        )

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        main, *_ = self.kernel.operands
        chosen = {e for e in expressions.branches(self.kernel.tree) if not isinstance(e, Number)}
        mixed = inputs[0] if chosen == {main} else metadata.after_mixing(inputs)
        return self.kernel.infer(covering([mixed, *inputs[1:]]), inputs)

    def required(self, box: Box) -> tuple[Box, ...]:
        return tuple(each.required(box) for each in self.placements)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        arrays = [each.arranged(own) for each, own in zip(self.placements, inputs, strict=True)]
        return self.kernel.run(box, arrays), Counts()

    def memory(self, box: Box, device: Device) -> int:
        return size_of(box) * self.kernel.passed.itemsize


def build(step: Formula, image: Node, others: Mapping[str, Node]) -> Node:
    tree, named = step.tree(), {**others, CURRENT: image}
    found = {name: _operand(name, named) for name in expressions.names(tree)}
    # The result takes its metadata from the main input, which is put first.
    chosen = expressions.branches(tree)
    order = sorted(
        found, key=lambda n: (rank(found[n]), n in chosen, n.name == CURRENT), reverse=True
    )
    if step.channels is not None:  # It also supplies the channels that the step leaves out.
        found[Name(CURRENT)] = image
        order = list(dict.fromkeys([Name(CURRENT), *order]))
    for name in order:
        if origin(found[name]).options.unpack is None:
            packing.check_unpacked(found[name].spec, expressions.text(name))
    nodes = matched([with_nan_holes(found[name]) for name in order], map(expressions.text, order))
    specs = [node.spec for node in nodes]
    result = covering(specs)
    channels = chosen_channels(step, result)
    by_name = dict(zip(order, specs, strict=True))
    kernel = Kernel.of(_with_rounded_limits(tree, by_name), by_name, result.axes, channels)
    node = Node.of(Calc(kernel, tuple(Placement.of(spec, result.axes) for spec in specs)), *nodes)
    return alpha.renewed(node) if may_fill_holes(tree, order[0]) else node


def _with_rounded_limits(tree: Expression, specs: Mapping[Name, ImageSpec]) -> Expression:
    """Round a number that an unpacked image is compared with, as `threshold` rounds its value."""

    def rounded(node: Expression, dtype: DType | None) -> Expression:
        value = held(node.value, dtype) if isinstance(node, Number) and dtype is not None else None
        return node if value is None else Number(value)

    def visit(node: Expression, arguments: Sequence[Expression]) -> Expression:
        if not isinstance(node, Call):
            return node
        if expressions.FUNCTIONS[node.function].group == "comparison":
            names = (name for each in arguments for name in expressions.names(each))
            dtype = next((d for n in names if (d := specs[n].content.unpacked) is not None), None)
            arguments = [rounded(each, dtype) for each in arguments]
        return Call(node.function, tuple(arguments))

    return expressions.bottom_up(tree, visit)


def rank(node: Node) -> tuple[int, ...]:
    """Of several operands, the one that ranks highest is the main input."""
    spec, source = node.spec, origin(node).source
    long = sum(length != 1 for length in spec.shape)
    return bool(source.collection), long, metadata.is_placed(spec), bool(source.reader)


def _operand(name: Name, named: Mapping[str, Node]) -> Node:
    if name.name in named:
        node = named[name.name]
        return node if name.channel is None else with_channel(node, name.channel)
    channels = named[CURRENT].spec.channels
    if name.channel is None and name.name.casefold() in map(str.casefold, channels):
        return with_channel(named[CURRENT], name.name)
    unnamed = " The channels have no names, so write image[0] for the first."
    has_unnamed = not channels and named[CURRENT].spec.length(CHANNEL) > 1
    raise InvalidValueError(
        f"there is no image or channel called {name.name!r}. "
        f"{suggest(name.name, [*named, *filter(None, channels)])}{unnamed * has_unnamed} Another "
        f"image is given by --with {name.name}=PATH ({name.name}=... in Python)."
    )
