"""Estimates how long work will still take, from how fast it has gone so far."""

import itertools
import statistics

_MOST_SAMPLES = 256
_RECENT = 0.75  # of the time so far
_SMALLEST_STEP = 0.1  # of the step before it
_LONGEST_WAIT = 2  # for a larger step, as a multiple of the time that the step before took
_OVERRATED = 1.1  # times what is now said to be done; a smaller fall is noise
_RECENT_GAPS = 4  # between samples; the longest of them limits how far an estimate counts down


class Pace:
    """The speed of one kind of work. Its times are seconds since that work began."""

    def __init__(self) -> None:
        self._samples = [(0.0, 0.0)]  # each time at which more was done, with the amount by then
        self._has_worked = False

    def has_warmed_up(self, now: float) -> None:
        """The time before this went on starting, unless some work was done in it."""
        if self._samples == [(0, 0)] and not self._has_worked:
            self._samples = [(now, 0.0)]

    def note(self, now: float, done: float) -> None:
        """Record that the amount `done` has been finished by `now`.

        A GPU finishes a sub-tile in one large step, and writing it then adds a tiny one. A sample
        of the tiny step would make the large one look late, so it is skipped. If no large step
        follows, the work really has slowed down, and tiny steps are sampled again.
        """
        samples = self._samples
        self._has_worked |= done > 0
        # If a stage has proved costlier than it seemed, all earlier amounts were overrated.
        if samples[-1][1] > _OVERRATED * done:
            del samples[1:]
        last, done_last = samples[-1]
        earlier, done_earlier = samples[-2] if len(samples) > 1 else samples[-1]
        is_overdue = now - last > _LONGEST_WAIT * (last - earlier)
        if done - done_last > (0 if is_overdue else _SMALLEST_STEP * (done_last - done_earlier)):
            if len(samples) > 2 and last - earlier < now / _MOST_SAMPLES:
                samples.pop()
            samples.append((max(now, samples[-1][0] + 1e-6), done))
            if len(samples) > 2 * _MOST_SAMPLES:
                del samples[2:-1:2]

    @property
    def rate(self) -> float | None:
        """The amount done in a second, or None before anything is done.

        Work starts slowly, with imports and compiling, and then advances in bursts, since threads
        finish together. A line that is fitted through the recent samples is misled by neither.
        """
        if len(self._samples) < 2:
            return None
        (start, _), (first, _), (last, done) = *self._samples[:2], self._samples[-1]
        recent = [each for each in self._samples[1:] if each[0] >= (1 - _RECENT) * last]
        if len(recent) < 3 or last - recent[0][0] < (first - start) / 2:
            return done / (last - start)
        return statistics.linear_regression(*zip(*recent, strict=True)).slope

    def seconds_for(self, amount: float, now: float) -> float | None:
        """How long `amount` more will take. Between two samples, the estimate counts down."""
        if not (rate := self.rate):
            return None if amount else 0.0
        # The gap before the first step includes starting, so it counts only if there is no other.
        samples = self._samples[1:] if len(self._samples) > 2 else self._samples
        times = [time for time, _ in samples[-1 - _RECENT_GAPS :]]
        longest_gap = max(later - earlier for earlier, later in itertools.pairwise(times))
        return max(amount / rate - min(now - times[-1], longest_gap), 0.0)
