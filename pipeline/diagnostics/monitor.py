"""Follows the job of one image, for the progress bar, the dashboard's page and the report."""

import functools
import math
from collections.abc import Mapping, Sequence

from pipeline.core.geometry import Box, size_of
from pipeline.diagnostics.bottleneck import bottleneck
from pipeline.diagnostics.meter import DECODED, TileResult
from pipeline.diagnostics.passes import Passes, Role
from pipeline.diagnostics.progress import Progress
from pipeline.diagnostics.tile_map import TileMap
from pipeline.diagnostics.usage import Usage
from pipeline.diagnostics.watch import Audience, Figures, Watch
from pipeline.plan import Plan
from pipeline.util.text import plural, shape_text

_DOING = {"levels": "making the pyramid", "file": "assembling the file"}


class Monitor(Watch):
    def __init__(self, plan: Plan, title: str, source: str, audience: Audience) -> None:
        super().__init__(title, source, audience, Usage(plan._resources.names))
        self._plan, self.passes = plan, Passes(plan)
        self.tiles = self.splits = 0
        self._kept = 0  # the pixels that earlier runs have finished, of the main or a stored pass
        self._running: Sequence[Box] = ()
        self._within: dict[Box, float] = {}  # the share that is done of unfinished tiles
        self._last_sweep = ""

    @functools.cached_property
    def _map(self) -> TileMap:
        return TileMap(self._plan)

    def begin(self, role: Role) -> None:
        """Start counting the tiles of another pass."""
        self._within = {}
        self.passes.begin(role)

    def keep(self, box: Box) -> None:
        """Count a region of the result that an earlier run has finished."""
        self._mark_done(box)
        self._kept += size_of(box)
        self.passes.keep("tiles", size_of(box))

    def keep_pass(self, pixels: int) -> None:
        """Count a stored pass that an earlier run has finished."""
        self._kept += pixels
        self.passes.keep("tiles", pixels)

    def add(self, result: TileResult) -> None:
        """Count a finished tile."""
        if self.passes.role.is_main:
            self._mark_done(result.box)
            self.tiles += 1
        self.splits += result.was_split
        self.usage.add(result)
        self._within.pop(result.box, None)
        self._running = [box for box in self._running if box != result.box]
        self.advance(size_of(result.box))

    def advance(self, pixels: float) -> None:
        """Count pixels of the current pass as done."""
        self.passes.add(pixels)
        self.passes.note(sum(size_of(box) * share for box, share in self._within.items()))

    def finish(self) -> None:
        """Count all that is left of the current kind of work as done."""
        passes = self.passes
        passes.done[passes.role.kind] = passes.total[passes.role.kind]
        self.see((), {})

    def see(self, running: Sequence[Box], shares: Mapping[Box, float] | None) -> None:
        """Note which tiles are running, and the workers' `shares` of tiles, if there are new ones.

        Those include tiles that have been read for the halo of a running one.
        """
        if shares and not any(shares.values()):
            self.passes.has_warmed_up()
        if shares is not None:
            known = {box: self._within[box] for box in running if box in self._within}
            self._within = {**known, **shares}
        self._running = running
        self.advance(0)
        self.tell()

    def _mark_done(self, box: Box) -> None:
        if self.audience.post:
            self._map.mark_done(box)

    def has_swept(self, histories: list[list[float]], *, before_this_run: bool = False) -> None:
        """Record the sweeps that `iterate` has done so far.

        `histories` has a list for each loop that has begun, with the largest change in each sweep.
        """
        self.passes.has_swept(histories, before_this_run=before_this_run)
        if histories and histories[-1]:
            count = sum(map(len, histories))
            self._last_sweep = f"sweep {count:,} changed a pixel by {histories[-1][-1]:.3g}"

    @property
    def _total(self) -> int:
        """The pixels of the result. Each sweep counts every pixel again."""
        return math.prod(self._plan.shape) + round(self.passes.total["sweeps"])

    @property
    def resumed(self) -> float:
        """The fraction of the work that earlier runs had done."""
        stored = (each.pass_.shape for each in self._plan._earlier.values() if each.pass_.store)
        total = self._total + sum(map(math.prod, stored))
        return (self._kept + self.passes.kept["sweeps"]) / max(total, 1)

    @property
    def progress(self) -> Progress:
        passes, total, stages = self.passes, self._total, self.usage.stage_seconds
        done = total if passes.share == 1 else min(round(passes.share * total), total - 1)
        rate = max(done - self.resumed * total, 0) * self._plan.dtype.itemsize / self.seconds
        # Until a tile has been timed, the kernels are taken to set the pace.
        moving = _moving(stages) / spent if (spent := sum(stages.values())) else 0
        left = passes.seconds_left(moving)
        return Progress(done, total, rate, left, passes.may_end_early, self._doing)

    @property
    def _doing(self) -> str:
        return self.passes.role.doing or _DOING.get(self.passes.role.kind, "")

    @property
    def decodes(self) -> float:
        """How many times each input chunk that the job needs was decoded, on average."""
        first = self._plan._passes[0].pass_
        reader, held = first.source.reader, first.streamed(tuple(max(n, 1) for n in first.shape))
        boxes = (box for node, box in held if node is first.root.sources[0])
        return self.usage.sums[DECODED] / max(sum(map(reader.chunks_in, boxes)) if reader else 0, 1)

    @property
    def bottleneck(self) -> str:
        return bottleneck(self._plan, self.usage.sums, self.seconds)

    def _details(self) -> Figures:
        plan, is_running = self._plan, self._ended is None
        return {
            "image": f"{shape_text(plan.shape)} {plan.dtype}, axes {plan.axes}",
            "steps": plan._steps,
            "doing": (is_running and self._doing) or self._last_sweep,
            "device": plan._resources.description if plan.device == "gpu" else "CPU",
            "plan": _summary(plan),
            "tiles": self.tiles,
            "bottleneck": self.bottleneck,
            **self._map.figures(self._running if is_running and self._is_on_map else ()),
        }

    @property
    def _is_on_map(self) -> bool:
        """Whether the current pass has the result's grid."""
        return self.passes.role.kind in ("tiles", "sweeps") and not self._doing


def _moving(stages: Mapping[str, float]) -> float:
    """The seconds to write the result and read it again. A slow input does not make that longer."""
    writing = stages["download"] + stages["encode"] + stages["write"]
    return writing + min(stages["read"] + stages["upload"], writing)


def _summary(plan: Plan) -> str:
    if plan._loops:
        sweeps = ". Then ".join(map(str, plan._loops))
        return f"Sweeps: {sweeps}. The map fills after the last"
    return f"{plural(plan.tiles, 'tile')} of {shape_text(plan.tile)}, by {plan.route}"
