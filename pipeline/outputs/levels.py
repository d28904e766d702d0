"""The passes that make an output's smaller levels, and the copies of its labels."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from pipeline.diagnostics.meter import DECODED
from pipeline.errors import StoreError
from pipeline.execution.runner import Runner
from pipeline.formats import Source
from pipeline.formats.pyramids import Derivation
from pipeline.graph import Downsample, Node, OpenOptions, opened
from pipeline.plan import Level, Pass, Target, plan_pass
from pipeline.storage import Writer
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.faults import wrap_errors
from pipeline.storage.workspaces import Workspace

_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def downsampled(node: Node, derivation: Derivation) -> Node:
    rule = derivation.factors, derivation.averages, derivation.nodata, derivation.special
    return Node.of(Downsample(node.spec.shape, derivation.files.shape, *rule), node)


def graph_of(derivation: Derivation) -> Node:
    """The graph that makes a derived array from the stored one before it."""
    axes = _LETTERS[: len(derivation.source.shape)]
    return downsampled(opened(Source(derivation.source), OpenOptions(axes)), derivation)


def following(files: ChunkFiles, derivations: Iterable[Derivation]) -> Iterator[Derivation]:
    """The leading derivations that are each made from the one before, starting at `files`."""
    for each in derivations if files.order is None else ():
        if each.source.folder != files.folder:
            return
        files = each.files
        yield each


def as_levels(root: Node, derivations: Iterable[Derivation]) -> tuple[Level, ...]:
    levels = [Level(root, ())]
    for each in derivations:
        levels.append(Level(downsampled(levels[-1].node, each), each.files.unit))
    return tuple(levels[1:])


def writers(workspace: Workspace, derivations: Iterable[Derivation]) -> list[Writer]:
    """Each gets an empty folder, so a resumed job makes its levels anew."""
    found = [Writer(each.files, workspace.scratch) for each in derivations]
    for folder in (writer.files.folder for writer in found):
        with wrap_errors(StoreError, "write", folder):
            folder.make(workspace.array)
            folder.remove([entry.key for entry in folder.entries()])
    return found


def derive(runner: Runner, workspace: Workspace, derivations: Sequence[Derivation]) -> None:
    """Each pass reads one stored array, and makes as many levels from it as its tiles allow.

    They run on the CPU, since a GPU would gain nothing on pixels that have to be decoded first.
    """
    resources = dataclasses.replace(runner.plan._resources, device="cpu", nvcomp=False)
    while derivations:
        first, *rest = derivations
        root, files = graph_of(first), first.files
        levels = as_levels(root, following(files, rest))
        plan = plan_pass(Pass(root, resources, Target(files.chunks, files.unit), levels))
        count = 1 + plan.setting.levels
        runner.run_pass(
            plan,
            lambda result: result.figures.update({DECODED: 0}),  # these are no chunks of the input
            writers=writers(workspace, derivations[:count]),
            weight=0,
            name="pyramid",
        )
        derivations = derivations[count:]
