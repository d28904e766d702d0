"""An input and the steps on it: the stages, plans and jobs behind an `Image`."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pipeline.backends import Counts
from pipeline.clusters import workers
from pipeline.clusters.workers import DeviceChoice
from pipeline.core import dtypes
from pipeline.core.chain import Chain, Stage
from pipeline.core.geometry import Box, Shape, whole
from pipeline.core.holes import Nodata, held
from pipeline.core.primitives import Primitive
from pipeline.diagnostics.progress import OnProgress
from pipeline.errors import InvalidValueError
from pipeline.execution import computing, graph
from pipeline.formats import OutputFormat, Result, Source, WriteOptions, format_for, is_dask
from pipeline.formats.cropping import Crop
from pipeline.formats.scaling import Outdated, outdated, rescaled
from pipeline.plan import ROUTES, Plan, Problem, RouteChoice, make_plan
from pipeline.plan.iteration import iterated_plan
from pipeline.reading import Reading
from pipeline.steps import Content, Iterate, Lowered, Step, check_count, derivative_unit, lowered
from pipeline.storage.output import Kind
from pipeline.util import values

_WORTH_EVERY_GPU = 2**26  # pixels; starting up a GPU takes longer than filtering fewer


class RunOptions(NamedTuple):
    device: Any = "auto"
    tile: Any = None
    memory: Any = None
    route: Any = "auto"


class Handover(abc.ABC):
    """A point of a chain at which the result so far becomes the input of the steps that follow."""

    earlier: "Filtering"
    crop: Crop

    @property
    @abc.abstractmethod
    def carried(self) -> Content | None:
        """What the values that it hands on are. None if they can be read as an input's."""

    @abc.abstractmethod
    def pixels(self, box: Box, client: Any, how: RunOptions) -> Any:
        """Those that it hands on in `box`, as a Dask array."""

    @abc.abstractmethod
    def on_whole(self, step: Step) -> Step:
        """A later step, as it is written for the earlier image."""

    @abc.abstractmethod
    def stated(self) -> dict[str, Any]:
        """As a step of the record."""

    @abc.abstractmethod
    def after(self, earlier: "Filtering") -> "Filtering":
        """The same point in another chain."""


@dataclass(frozen=True, eq=False)
class Filtering:
    reading: Reading
    written: tuple[Step, ...] = ()
    steps: tuple[Step, ...] = ()  # in pixels, and with channels by index
    handover: Handover | None = None  # that these steps follow

    @property
    def shape(self) -> Shape:
        return self.reading.source.shape

    @property
    def axes(self) -> str:
        return self.reading.axes

    @property
    def dtype(self) -> dtypes.DType:
        return self.stages()[-1].dtype

    @property
    def carried(self) -> Content | None:
        return self.handover.carried if self.handover else None

    @property
    def is_masked(self) -> bool:
        return bool(self.reading.nodata and self.reading.nodata.masked)

    def links(self) -> list["Filtering"]:
        """From the one that has the input to this one."""
        return [*self.handover.earlier.links(), self] if self.handover else [self]

    @property
    def origin(self) -> Source:
        return self.links()[0].reading.source

    def texts(self, *, as_written: bool = False) -> list[str]:
        """Of all the steps from the input on."""
        parts = ((k.handover, *(k.written if as_written else k.steps)) for k in self.links())
        return [str(each) for part in parts for each in part if each]

    def on_input(self) -> tuple[Step, ...]:
        """All the steps, as they are written for the input with no crop."""
        steps: tuple[Step, ...] = ()
        for link in reversed(self.links()):
            steps = (*link.written, *steps)
            steps = tuple(map(link.handover.on_whole, steps)) if link.handover else steps
        return steps

    def first_image(self) -> "Filtering":
        """Of a plate or a series. Any other image is its own."""
        if not self.origin.collection:
            return self
        reading = self.links()[0].reading
        source = dataclasses.replace(reading.source, collection=None)
        return self.on(dataclasses.replace(reading, source=source))

    def on(
        self, reading: Reading, rewrite: Callable[[Sequence[Step]], Sequence[Step]] = tuple
    ) -> "Filtering":
        """The same crops on another input, and between them the steps as `rewrite` has them."""
        result = Filtering(reading)
        for link in self.links():
            result = link.handover.after(result) if link.handover else result
            result = result.then(rewrite(link.written))
        return result

    def then(self, steps: Sequence[Step]) -> Self:
        so_far = sum(len(link.steps) + bool(link.handover) for link in self.links())
        check_count(so_far + len(steps))
        fitted = (*self.steps, *map(self.reading.fitted, steps))
        return dataclasses.replace(self, written=(*self.written, *steps), steps=fitted)

    def check_is_one(self, fix: str = "use save") -> None:
        if found := self.reading.source.collection:
            raise InvalidValueError(
                f"{found.folder} is a {found.kind} of images. To filter them all, {fix}. "
                f"Or name one, as in {found.folder / found.images[0]}"
            )

    def stages(self, dtype: DTypeLike | None = None) -> tuple[Stage, ...]:
        return self._lowered(dtype).stages

    def _lowered(self, dtype: DTypeLike | None = None) -> Lowered:
        override = None if dtype is None else dtypes.supported(dtype)
        if override not in self._lowerings:
            source, content = self.reading.source, self.carried or self.reading.content
            given = self.steps, self.axes, self.shape, source.dtype, override, self.holes, content
            self._lowerings[override] = lowered(*given)
        return self._lowerings[override]

    @functools.cached_property
    def _lowerings(self) -> dict[dtypes.DType | None, Lowered]:
        return {}

    @property
    def content(self) -> Content:
        """What the result's values are."""
        return self._lowered().content

    @property
    def holes(self) -> Nodata | None:
        """Holes that earlier steps carry over stay holes, even if a slice has dropped alpha."""
        has_earlier = self.handover and self.carried and self.handover.earlier.holes
        return self.reading.holes or (Nodata(None) if has_earlier else None)

    def chain(self, dtype: DTypeLike | None = None) -> Chain:
        return Chain(self.stages(dtype), self.shape, self._outline(dtype).dtype)

    def unrounded(self) -> tuple[Chain, Content]:
        """The chain that gives its values as they would pass to a further step."""
        chain = self.chain()
        return chain.unrounded(), self.content._replace(is_carried=True)

    def input(self, dtype: DTypeLike | None, client: Any, how: RunOptions) -> Source:
        """As the stages take it."""
        if self.handover and self.handover.earlier.has_steps and all(self.shape):
            pixels = self.handover.pixels(whole(self.shape), client, how)
            return dataclasses.replace(self.reading.source, pixels=pixels)
        return self._outline(dtype)

    @property
    def has_steps(self) -> bool:
        return any(link.steps or link.carried for link in self.links())

    def _outline(self, dtype: DTypeLike | None) -> Source:
        """The input, or after a handover what stands for it."""
        needs_nan = self.is_masked and not self.carried and self.stages(dtype)[-1].holes
        return self.reading.with_nan if needs_nan else self.reading.source

    def device(self, device: object) -> DeviceChoice:
        choice = workers.read_device(device)
        if not self.origin.on_gpu:
            return choice
        if choice == "cpu":
            raise InvalidValueError(
                "A CuPy array is filtered on its own GPU. For the CPU, give a NumPy array."
            )
        return "gpu"

    def nodata(self, dtype: DTypeLike | None = None) -> float | None:
        """What marks the result's holes."""
        holes, given = self.stages(dtype)[-1].holes, self.reading.nodata
        return holes.mark if holes else given.value if given else None

    @property
    def outdates(self) -> Outdated:
        """What the steps make untrue of the values' meaning."""
        every = (primitive for link in self.links() for primitive in link.own_ops())
        return outdated(every)

    def own_ops(self) -> list[Primitive]:
        return [primitive for step in self.steps for primitive in step.recipe(self.axes)]

    def output_format(
        self, kind: Kind, dtype: DTypeLike | None, write_options: WriteOptions
    ) -> OutputFormat:
        reading, last, nodata = self.reading, self.stages(dtype)[-1], self.nodata(dtype)
        if (
            nodata is None and not reading.nodata and reading.open_options.nodata is None
        ):  # declared, but not in use
            stated = reading.source.metadata.nodata
            nodata = None if stated is None else held(stated, last.dtype)
        source = rescaled(reading.source, self.outdates)
        if self.carried:  # a format keeps some things only for as long as the dtype stays
            stand_in = np.broadcast_to(np.zeros((), self.origin.dtype), self.shape)
            source = dataclasses.replace(source, pixels=stand_in)
        content = self.content
        result = Result(
            source,
            self.axes,
            reading.spacing,
            last.dtype,
            nodata,
            # The input's mask would miss the holes that a derivative adds. `nodata` marks them all.
            is_masked=self.is_masked and not content.has_new_holes,
            is_categorical=reading.is_categorical,
            masks=content.of_kind("mask"),
            transparent_by=reading.holes.alpha if reading.holes else None,
        )
        return format_for(kind, result, write_options)

    def plan(
        self,
        client: Any,
        dtype: DTypeLike | None,
        how: RunOptions,
        output_format: OutputFormat | None = None,
        *,
        source: Source | None = None,
        chain: Chain | None = None,
        lazy: bool = False,
        every_gpu: bool = True,
    ) -> Plan:
        source, layout = (
            source or self.input(dtype, client, how),
            output_format and output_format.layout,
        )
        chain = chain or self.chain(dtype)
        by_dask = lazy or is_dask(source.pixels)
        route = values.choice(ROUTES)(how.route, "route")
        if by_dask and route == "own-halo":
            raise InvalidValueError("A Dask array gets its halos by the route overlap only.")
        large = math.prod(chain.shape) >= _WORTH_EVERY_GPU
        problem = Problem(
            chain,
            workers.resources(
                client,
                self.device(how.device),
                None if how.memory is None else values.byte_count(how.memory, "memory"),
                every_gpu=every_gpu and large and not (by_dask or source.on_gpu),
            ),
            read_chunk=source.reader.chunks if source.reader else None,
            write_chunk=layout.chunks if layout else None,
            write_unit=layout.unit if layout else None,
            plain_zstd=bool(output_format and output_format.takes_nvcomp),
            by_dask=by_dask,
            encoder_bytes=layout.encoder_bytes(chain.dtype) if layout else 0,
            makes_copies=bool(source.reader and source.reader.makes_copies),
        )
        tile = None if how.tile is None else values.lengths(how.tile, "tile", len(self.shape))
        planner = functools.partial(
            make_plan,
            axes=self.axes,
            steps=self.texts(),
            route=cast(RouteChoice, route),
            notes=[*self.reading.notes, *self._notes(chain, output_format)],
        )
        if any(stage.sweeps for stage in chain.stages) and all(chain.shape) and not lazy:
            return iterated_plan(problem, planner, tile)
        return planner(problem, tile=tile, blocks=None if layout else source.blocks, one_graph=lazy)

    def _notes(self, chain: Chain, output_format: OutputFormat | None) -> Iterator[str]:
        """What the plan says beyond its figures."""
        if self.carried:
            yield f"The tiles, halo and memory are those of what follows {self.handover}."
            if any(isinstance(step, Iterate) for link in self.links()[:-1] for step in link.steps):
                yield "Sweeps that come before a slice have no checkpoints and no history."
        if self.holes and (holes := chain.stages[-1].holes):
            yield self.holes.described(holes.mark)
            if self.content.has_new_holes:
                yield "A derivative is a hole wherever its window holds one."
        units = (derivative_unit(link.steps, link.reading.spacing) for link in self.links())
        if unit := next(filter(None, units), None):
            yield f"Derivatives are per {unit.symbol}."
        if self.reading.alpha and chain.dtype != self.origin.dtype:
            yield f"Alpha keeps the values that it has as {self.origin.dtype}; none is rescaled."
        if output_format and output_format.dropped:
            yield f"The output drops: {'; '.join(output_format.dropped)}."

    def lazy(self, client: Any, dtype: DTypeLike | None, how: RunOptions) -> Any:
        """The result as a Dask array."""
        source = self.input(dtype, client, how)
        result = graph.lazy_result(source, self.plan(client, dtype, how, source=source, lazy=True))
        if not self.is_masked:
            return result
        import dask.array as da

        valid = self.reading.source.valid
        if self.origin.reader:
            valid = self._valid.lazy(client, None, RunOptions("cpu"))
        holes = da.broadcast_to(da.asarray(valid) == 0, result.shape).rechunk(result.chunks)
        return da.ma.masked_array(result, self._with_new_holes(holes, result))

    def compute(
        self,
        client: Any,
        dtype: DTypeLike | None,
        how: RunOptions,
        out: NDArray[Any] | None = None,
        on_progress: OnProgress | None = None,
        title: str | None = None,
    ) -> tuple[NDArray[Any], Counts]:
        """With a `title`, the dashboard shows it as a job."""
        source = self.input(dtype, client, how)
        plan = self.plan(client, dtype, how, source=source)
        result, counts = computing.compute(source, plan, client, out, on_progress, title)
        return self.masked(result, client), counts

    def masked(self, result: NDArray[Any], client: Any = None) -> NDArray[Any]:
        if not self.is_masked:
            return result
        valid = self.reading.source.valid
        valid = (
            self._valid.compute(client, None, RunOptions("cpu"))[0] if self.origin.reader else valid
        )
        holes = np.broadcast_to(np.asarray(valid) == 0, result.shape).copy()
        return np.ma.MaskedArray(result, self._with_new_holes(holes, result))

    def _with_new_holes(self, holes: Any, result: Any) -> Any:
        """The input's mask, and the pixels that a derivative has marked as holes."""
        if not self.content.has_new_holes:
            return holes
        return holes | (result != result) | (result == self.nodata(result.dtype))

    @property
    def _valid(self) -> "Filtering":
        return Filtering(Reading(Source(self.reading.source.valid), self.axes))
