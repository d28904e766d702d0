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
from pipeline.plan import Level, Pass, PassPlan, Plan, Target, plan_pass
from pipeline.storage import Reader, Writer
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import wrap_errors
from pipeline.storage.workspaces import Workspace

_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def _op(derivation: Derivation) -> Downsample:
    rule = derivation.factors, derivation.averages, derivation.nodata, derivation.special
    valid_shape = derivation.valid.shape if derivation.valid else None
    return Downsample(derivation.source.shape, derivation.files.shape, *rule, valid_shape)


def on_stored(op: Downsample, source: Reader, valid: Reader | None = None) -> Node:
    """Return the graph that downsamples a stored array, which may have a mask."""
    options = OpenOptions(_LETTERS[: len(source.shape)])
    return Node.of(op, *(opened(Source(each), options) for each in (source, valid) if each))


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
        levels.append(Level(Node.of(_op(each), levels[-1].node), each.files.unit))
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


def planned(plan: Plan, derivations: Sequence[Derivation]) -> list[PassPlan]:
    """Plan the passes that make these arrays. Each reads one, and makes all that its tiles allow.

    They run on the CPU, since a GPU would gain nothing on pixels that must be decoded first.
    """
    resources, plans = dataclasses.replace(plan._resources, device="cpu"), []
    while derivations:
        first, *rest = derivations
        root, files = on_stored(_op(first), first.source, first.valid), first.files
        levels = as_levels(root, following(files, rest))
        plans.append(plan_pass(Pass(root, resources, Target(files.chunks, files.unit), levels)))
        derivations = derivations[1 + plans[-1].setting.levels :]
    return plans


def derive(runner: Runner, workspace: Workspace, derivations: Sequence[Derivation]) -> None:
    """Make the derived arrays."""
    if not derivations:
        return
    runner.monitor.passes.total["levels"] = pixels_read(derivations)
    for plan in planned(runner.plan, derivations):
        count, size = 1 + plan.setting.levels, math.prod(derivations[0].files.shape)
        runner.run_pass(
            plan,
            lambda result: result.figures.update({DECODED: 0}),  # these are not input chunks
            writers=writers(workspace, derivations[:count]),
            role=Role("levels", pixels_read(derivations[:count]) / max(size, 1)),
            name="pyramid",
        )
        derivations = derivations[count:]
    runner.monitor.finish()
