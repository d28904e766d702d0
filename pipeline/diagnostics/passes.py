"""How far a job is through all its passes, and how long the rest will take."""

import contextlib
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pipeline.diagnostics.pace import Pace
from pipeline.plan import Plan

# The kinds of work, each of which has its own speed. "tiles" are the passes that read an input.
Kind = Literal["tiles", "sweeps", "levels", "file"]

# What a pixel of each kind counts on the progress bar. Pyramid levels and a TIFF or PNG are made
# from pixels that are already filtered, so they take a fraction of the time.
_WEIGHTS: dict[Kind, float] = {"tiles": 1, "sweeps": 1, "levels": 0.25, "file": 0.1}
# What such a pixel is expected to cost, against reading and writing one of the main pass.
_COSTS: dict[Kind, float] = {"levels": 0.6, "file": 0.3}


class Role(NamedTuple):
    """The part that a pass has in its job."""

    kind: Kind
    times: float = 1  # how often each of its pixels counts, such as once for each sweep
    is_main: bool = False
    doing: str = ""  # what the user is told, if its tiles are not those of the result


MAIN, EARLIER = Role("tiles", is_main=True), Role("tiles")
FINDING = Role("tiles", doing="finding a statistic of the whole image")
PROJECTING = Role("tiles", doing="projecting")


class Passes:
    """Counts pixels by the kind of work. `done` includes what earlier runs did, which is `kept`."""

    def __init__(self, plan: Plan) -> None:
        self._loops, self.role = plan._loops, MAIN
        self.total, self.done, self.kept = (defaultdict[Kind, float](float) for _ in range(3))
        befores = filter(None, (loop.before for loop in plan._loops))
        for each in (*plan._earlier.values(), *befores, plan._main):
            count = each.pass_.reduction.passes if each.pass_.reduction else 1
            self.total["tiles"] += count * math.prod(each.pass_.shape)
        self.may_end_early = False  # whether a loop is still to meet its `tol`
        self._within_tiles = self._share = 0.0
        self._paces, self._clocks = defaultdict[Kind, Pace](Pace), defaultdict[Kind, float](float)
        self._since = time.perf_counter()
        self.has_swept([])

    def begin(self, role: Role) -> None:
        self._tick()
        self.role, self._within_tiles = role, 0

    def add(self, pixels: float) -> None:
        self.done[self.role.kind] += pixels * self.role.times

    def keep(self, kind: Kind, pixels: float) -> None:
        self.done[kind] += pixels
        self.kept[kind] += pixels

    @contextlib.contextmanager
    def exactly(self, expected: float) -> Iterator[None]:
        """Correct the total once a reduction is over, which may take more passes or fewer."""
        before = self.done["tiles"]
        yield
        self.total["tiles"] += self.done["tiles"] - before - expected

    def has_warmed_up(self) -> None:
        """A worker has compiled its kernels, and is running the first."""
        self._paces[self.role.kind].has_warmed_up(self._tick())

    def note(self, within_tiles: float) -> None:
        """Take a sample of the speed. `within_tiles` are the pixels done in unfinished tiles."""
        self._within_tiles, kind = within_tiles * self.role.times, self.role.kind
        self._paces[kind].note(self._tick(), self._done(kind) - self.kept[kind])

    def has_swept(
        self, histories: Sequence[Sequence[float]], *, before_this_run: bool = False
    ) -> None:
        """`histories` has a list for each loop that has begun, with a number for each sweep."""
        done, total, self.may_end_early = 0, 0, False
        for loop, history in itertools.zip_longest(self._loops, histories):
            sweeps, count = loop.sweeps, len(history or ())
            is_over = bool(history and sweeps.is_over(history))
            done += count * math.prod(sweeps.shape)
            total += (count if is_over else sweeps.n) * math.prod(sweeps.shape)
            self.may_end_early |= sweeps.tol is not None and not is_over
            if before_this_run and history is not None and loop.before:
                self.keep("tiles", math.prod(loop.before.pass_.shape))
        self.done["sweeps"], self.total["sweeps"] = done, total
        if before_this_run:
            self.kept["sweeps"] = done

    @property
    def share(self) -> float:
        """The fraction of the job that is done. It never falls, even if tiles have to be redone."""
        total = sum(_WEIGHTS[kind] * pixels for kind, pixels in self.total.items())
        left = sum(_WEIGHTS[kind] * self._left(kind) for kind in self.total)
        self._share = max(self._share, 1 - left / total if total else 1)
        return self._share

    def seconds_left(self, moving: float) -> float | None:
        """`moving` is the share of the workers' time that moving the result's pixels takes."""
        seconds, now = 0.0, self._tick()
        for kind in filter(self._left, list(self.total)):
            clock = now if kind == self.role.kind else self._clocks[kind]
            own = self._paces[kind].seconds_for(self._left(kind), clock)
            if own is None and kind in _COSTS and (rate := self._paces["tiles"].rate):
                own = self._left(kind) / rate * moving * _COSTS[kind]
            if own is None:
                return None
            seconds += own
        return seconds

    def _done(self, kind: Kind) -> float:
        return self.done[kind] + self._within_tiles * (kind == self.role.kind)

    def _left(self, kind: Kind) -> float:
        return max(self.total[kind] - self._done(kind), 0)

    def _tick(self) -> float:
        """Advance the clock of the current kind of work, and return its time."""
        before, self._since = self._since, time.perf_counter()
        self._clocks[self.role.kind] += self._since - before
        return self._clocks[self.role.kind]
