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

from pipeline import dtypes, values
from pipeline.backends import Counts
from pipeline.errors import InvalidValueError
from pipeline.filters import (
    Content,
    GaussianStep,
    Iterate,
    Lowered,
    Step,
    check_count,
    derivative_unit,
    lowered,
)
from pipeline.formats import Product, Result, Source, Wishes, is_dask, product_for
from pipeline.formats.cropping import Crop
from pipeline.formats.scaling import Outdated, outdated, rescaled
from pipeline.geometry import Box, Shape, whole
from pipeline.holes import Nodata, held
from pipeline.ops import Op
from pipeline.plan import ROUTES, Plan, Problem, RouteChoice, make_plan
from pipeline.plan.iteration import iterated_plan
from pipeline.progress import OnProgress
from pipeline.provenance import Recipe, stated_step
from pipeline.reading import Reading
from pipeline.runtime import computing, earlier, graph, workers
from pipeline.runtime.collecting import Collecting
from pipeline.runtime.saving import Saving
from pipeline.runtime.workers import DeviceChoice
from pipeline.stages import Chain, Stage
from pipeline.storage import Output
from pipeline.storage.output import Kind

_WORTH_EVERY_GPU = 2**26  # pixels; starting up a GPU takes longer than filtering fewer


class How(NamedTuple):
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
    def pixels(self, box: Box, client: Any, how: How) -> Any:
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
        source, content = self.reading.source, self.carried or self.reading.content
        return lowered(
            self.steps, self.axes, self.shape, source.dtype, override, self.holes, content
        )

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

    def input(self, dtype: DTypeLike | None, client: Any, how: How) -> Source:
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
        every = (op for link in self.links() for op in link.own_ops())
        return outdated(every)

    def own_ops(self) -> list[Op]:
        return [op for step in self.steps for op in step.recipe(self.axes)]

    def product(self, kind: Kind, dtype: DTypeLike | None, wishes: Wishes) -> Product:
        reading, last, nodata = self.reading, self.stages(dtype)[-1], self.nodata(dtype)
        if (
            nodata is None and not reading.nodata and reading.said.nodata is None
        ):  # declared, but not in use
            stated = reading.source.facts.nodata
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
        return product_for(kind, result, wishes)

    def plan(
        self,
        client: Any,
        dtype: DTypeLike | None,
        how: How,
        product: Product | None = None,
        *,
        source: Source | None = None,
        chain: Chain | None = None,
        lazy: bool = False,
        every_gpu: bool = True,
    ) -> Plan:
        source, layout = source or self.input(dtype, client, how), product and product.layout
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
            plain_zstd=bool(product and product.takes_nvcomp),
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
            notes=[*self.reading.notes, *self._remarks(chain, product)],
        )
        if any(stage.sweeps for stage in chain.stages) and all(chain.shape) and not lazy:
            return iterated_plan(problem, planner, tile)
        return planner(problem, tile=tile, blocks=None if layout else source.blocks, one_graph=lazy)

    def _remarks(self, chain: Chain, product: Product | None) -> Iterator[str]:
        nodata, holes = self.holes, chain.stages[-1].holes
        if self.carried:
            yield f"The tiles, halo and memory are those of what follows {self.handover}."
            if any(isinstance(step, Iterate) for link in self.links()[:-1] for step in link.steps):
                yield "Sweeps that come before a slice have no checkpoints and no history."
        if nodata and holes:
            stated = [] if nodata.value is None else [f"{nodata.value:g}"]
            is_new = holes.mark is not None and repr(holes.mark) != repr(nodata.value)
            marked = f" In the result they are {holes.mark:g}." if is_new else ""
            kinds = ["masked"] * nodata.masked + ["transparent"] * bool(nodata.alpha) + stated
            yield f"Pixels that are {' or '.join(kinds or ['transparent'])} are holes.{marked}"
            if self.content.has_new_holes:
                yield "A derivative is a hole wherever its window holds one."
        for link in self.links():
            steps = (s for step in link.steps for s in getattr(step, "inner", [step]))
            if any(isinstance(step, GaussianStep) and step.pixel_size for step in steps):
                yield f"Derivatives are per {derivative_unit(link.reading.spacing).symbol}."
                break
        if self.reading.alpha and chain.dtype != self.origin.dtype:
            yield f"Alpha keeps the values that it has as {self.origin.dtype}; none is rescaled."
        if product and product.dropped:
            yield f"The output drops: {'; '.join(product.dropped)}."

    def lazy(self, client: Any, dtype: DTypeLike | None, how: How) -> Any:
        """The result as a Dask array."""
        source = self.input(dtype, client, how)
        result = graph.lazy_result(source, self.plan(client, dtype, how, source=source, lazy=True))
        if not self.is_masked:
            return result
        import dask.array as da

        valid = self.reading.source.valid
        if self.origin.reader:
            valid = self._valid.lazy(client, None, How("cpu"))
        holes = da.broadcast_to(da.asarray(valid) == 0, result.shape).rechunk(result.chunks)
        return da.ma.masked_array(result, self._with_new_holes(holes, result))

    def compute(
        self,
        client: Any,
        dtype: DTypeLike | None,
        how: How,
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
        valid = self._valid.compute(client, None, How("cpu"))[0] if self.origin.reader else valid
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

    def saving(
        self, output: Output, resume: bool, dtype: DTypeLike | None, wishes: Wishes, how: How
    ) -> Saving | Collecting:
        reading = self.reading
        if collection := reading.source.collection:

            def member(path: str, output: Output) -> Saving:
                image = self.on(Reading.of(collection.source(path), reading.said))
                return image._saving(output, True, dtype, wishes, how)

            if output.kind != "ome-zarr":
                self.check_is_one("end the output in .ome.zarr")
            return Collecting(collection, member, output, resume)
        declares_holes = reading.nodata and reading.said.nodata is None and not self.handover
        if resume and declares_holes and earlier.ignores_holes(output):
            note = "The job began with a release that filters holes as data, and goes on so."
            old = dataclasses.replace(reading, nodata=None, notes=(*reading.notes, note))
            return dataclasses.replace(self, reading=old)._saving(
                output, resume, dtype, wishes, how
            )
        return self._saving(output, resume, dtype, wishes, how)

    def _saving(
        self, output: Output, resume: bool, dtype: DTypeLike | None, wishes: Wishes, how: How
    ) -> Saving:
        product = self.product(output.kind, dtype, wishes)
        if how.tile is not None:
            values.lengths(how.tile, "tile", len(self.shape))

        def prepare() -> tuple[Source, Plan]:
            client = workers.current_client()
            source = self.input(dtype, client, how)
            return source, self.plan(client, dtype, how, product, source=source)

        files: dict[str, bytes] = {}
        steps = []
        for link in self.links():
            steps += [link.handover.stated()] if link.handover else []
            steps += [stated_step(step, link.axes, files) for step in link.steps]
        recipe = Recipe.of(product, steps, files, self.reading.nodata)
        return Saving(recipe, product, self.chain(dtype), output, resume, prepare)
