"""Try a user's function on a sample before a job, to find its reach and its memory."""

import dataclasses
import uuid
import weakref
from collections.abc import Mapping
from typing import Any, cast

from pipeline import graph
from pipeline.core.axes import CHANNEL, SPACE
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Selection
from pipeline.core.holes import as_floats
from pipeline.errors import InvalidValueError, brief, warn
from pipeline.execution.computing import compute
from pipeline.execution.function_trial import Finding, FunctionTrial
from pipeline.execution.planning import RunOptions, device_for, resources_for
from pipeline.formats import is_dask
from pipeline.graph import Filter, Node, Program, map_blocks, program
from pipeline.graph.evaluate import largest_size
from pipeline.graph.filter import fitted, iterates
from pipeline.graph.map_blocks import MapBlocks
from pipeline.graph.node import Applied
from pipeline.steps import Map, Step

_MARGIN = 24  # pixels beyond the halo, on each side of the sample's middle
_MOST_READ = 2**26  # pixels that are read for a sample; beyond that, it is noise alone
_findings: "weakref.WeakKeyDictionary[Any, dict[str, Finding]]" = weakref.WeakKeyDictionary()


def tested(node: Node, client: Any, device: object, *, is_strict: bool = False) -> Node:
    """The graph with each function's memory as measured. A halo that is too narrow gets a warning.

    With `is_strict`, it is an error, and so is any that the function raises.
    """
    own = Program.of(node) if any(map(_has_a_function, node.nodes)) else None
    if not (own and any(isinstance(step, Map) and step.check for step in own.steps)):
        return node
    options = RunOptions(device_for(node, device))
    backend, steps = resources_for(client, options, every_gpu=False).device, list[Step]()
    main = graph.opened(own.main.source, own.main.options)
    first = graph.first_image(main)
    for step in own.steps:
        if isinstance(step, Map) and step.check:
            known = _findings.setdefault(step, {})
            try:
                if backend not in known:
                    mapped = _as_blocks(steps, step, first, own.others)
                    known[backend] = _tried(mapped, client, backend)
            except Exception as error:
                if is_strict:
                    raise
                warn(f"The halo of {step} could not be tested on a sample: {brief(error)}")
            finding = known.get(backend, Finding())
            if finding.seam and is_strict and step is own.steps[-1]:
                raise InvalidValueError(f"map: {finding.seam}")
            if finding.seam and not is_strict:
                warn(f"map: {finding.seam} To accept seams, give blend, or check=False.")
            step = dataclasses.replace(step, check=False, memory=step.memory or finding.memory)
        steps.append(step)
    return program.run(steps, main, own.others)


def _has_a_function(node: Node) -> bool:
    steps = node.op.written if isinstance(node.op, Filter) else ()
    return isinstance(node.op, MapBlocks) or any(isinstance(step, Map) for step in steps)


def _as_blocks(before: list[Step], step: Map, main: Node, others: Mapping[str, Any]) -> Node:
    """The step as an op of its own, even if a job would make it a part of a `Filter`."""
    if not step.is_filter:
        return program.run([*before, step], main, others)
    image = program.run(before, main, others)
    node = map_blocks.build(cast(Map, fitted(step, image.spec)), image, {})
    return dataclasses.replace(node, applied=Applied((step,), (), image, {}))


def _tried(node: Node, client: Any, backend: str) -> Finding:
    op = cast(MapBlocks, node.op)
    if not all(node.spec.shape):
        return Finding()
    spans = {}
    for letter, grid in op.grids.items():
        margin = _MARGIN if grid.halo or letter in SPACE else 1
        size = grid.size or min(2 * (grid.halo + margin), grid.length)
        spans[letter] = range(start := max(grid.length - size, 0) // 2, start + size)
    given = cast(Applied, node.applied)
    images = (
        given.image,
        *(given.others.get(name, given.image) for name in given.written[0].names()),
    )
    samples = [_sample(each, spans, client, backend) for each in images]
    trial = FunctionTrial(op, spans, samples, backend)
    if client is None:
        return trial.run()
    return cast(Finding, client.submit(trial.run, key=f"try-map-{uuid.uuid4().hex}").result())


def _sample(node: Node, spans: Mapping[str, range], client: Any, backend: str) -> Array | None:
    """The pixels under the sample, unless they would take long to compute."""
    spec = node.spec
    box = tuple(
        range(n) if a == CHANNEL or n == 1 else range(n)[spans[a].start : spans[a].stop]
        for a, n in zip(spec.axes, spec.shape, strict=True)
    )
    part = Node.of(graph.Crop(Selection(box, tuple(range(len(box)))), spec.axes), node)
    is_lazy = any(is_dask(graph.origin(each).source.pixels) for each in node.sources)
    is_slow = is_lazy or any(map(iterates, node.nodes))
    is_slow |= any(each.op.reduction or each.op.takes_whole_tiles for each in node.nodes)
    if is_slow or largest_size(part) > _MOST_READ:
        return None
    result = graph.finished(part, "float64")
    pixels, _ = compute(result, client, RunOptions(backend), every_gpu=False)
    return as_floats(pixels, result.spec.nodata)
