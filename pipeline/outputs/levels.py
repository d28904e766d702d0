"""The passes that make an output's pyramid levels and the copies of its labels."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from pipeline.diagnostics.meter import DECODED
from pipeline.diagnostics.passes import Role
from pipeline.errors import StoreError
from pipeline.execution.runner import Runner
from pipeline.formats import Source
from pipeline.formats.pyramids import Derivation
from pipeline.graph import Downsample, Node, OpenOptions, opened
from pipeline.plan import Level, Pass, Target, plan_pass
from pipeline.storage import Reader, Writer
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import wrap_errors
from pipeline.storage.workspaces import Workspace

_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def downsampled(node: Node, derivation: Derivation) -> Node:
    rule = derivation.factors, derivation.averages, derivation.nodata, derivation.special
    valid = derivation.valid
    op = Downsample(node.spec.shape, derivation.files.shape, *rule, valid.shape if valid else None)
    return Node.of(op, node, _read(valid)) if valid else Node.of(op, node)


def graph_of(derivation: Derivation) -> Node:
    """Return the graph that computes a derived array from its stored source."""
    return downsampled(_read(derivation.source), derivation)


def _read(reader: Reader) -> Node:
    return opened(Source(reader), OpenOptions(_LETTERS[: len(reader.shape)]))


def following(files: ChunkFiles, derivations: Iterable[Derivation]) -> Iterator[Derivation]:
    """Yield derivations for as long as each reads only the previous one, starting at `files`."""
    for each in derivations if files.order is None else ():
        if each.source.folder != files.folder or each.valid:
            return
        files = each.files
        yield each


def as_levels(root: Node, derivations: Iterable[Derivation]) -> tuple[Level, ...]:
    levels = [Level(root, ())]
    for each in derivations:
        levels.append(Level(downsampled(levels[-1].node, each), each.files.unit))
    return tuple(levels[1:])


def writers(workspace: Workspace, derivations: Iterable[Derivation]) -> list[Writer]:
    """Return a writer for each level, and empty its folder, since levels are never resumed."""
    found = [Writer(each.files, workspace.scratch) for each in derivations]
    for folder in (writer.files.folder for writer in found):
        with wrap_errors(StoreError, "write", folder):
            folder.make(workspace.array)
            folder.remove([entry.key for entry in folder.entries()])
    return found


def pixels_read(derivations: Iterable[Derivation]) -> int:
    return sum(math.prod(each.source.shape) for each in derivations)


def derive(runner: Runner, workspace: Workspace, derivations: Sequence[Derivation]) -> None:
    """Make the derived arrays. Each pass reads one array and makes all the levels its tiles allow.

    The passes run on the CPU, since a GPU would gain nothing on pixels that must be decoded first.
    """
    if not derivations:
        return
    resources = dataclasses.replace(runner.plan._resources, device="cpu")
    runner.monitor.passes.total["levels"] = pixels_read(derivations)
    while derivations:
        first, *rest = derivations
        root, files = graph_of(first), first.files
        levels = as_levels(root, following(files, rest))
        plan = plan_pass(Pass(root, resources, Target(files.chunks, files.unit), levels))
        count = 1 + plan.setting.levels
        runner.run_pass(
            plan,
            lambda result: result.figures.update({DECODED: 0}),  # these are not input chunks
            writers=writers(workspace, derivations[:count]),
            role=Role("levels", pixels_read(derivations[:count]) / max(math.prod(files.shape), 1)),
            name="pyramid",
        )
        derivations = derivations[count:]
    runner.monitor.finish()
