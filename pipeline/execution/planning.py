"""Planning a graph for the workers that there are, with the options that the user gave."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pipeline.clusters import workers
from pipeline.clusters.workers import DeviceChoice
from pipeline.errors import InvalidValueError
from pipeline.formats import is_dask
from pipeline.graph import Node, Reduction, origin
from pipeline.graph.evaluate import largest_size
from pipeline.plan import ROUTES, Level, Pass, Plan, Resources, Target, fused, make_plan
from pipeline.util import values

_WORTH_EVERY_GPU = 2**26  # pixels; starting up a GPU takes longer than filtering fewer


class RunOptions(NamedTuple):
    """The options that decide how a job runs, as the user gave them. None changes a pixel."""

    device: Any = "auto"
    tile: Any = None
    memory: Any = None
    route: Any = "auto"
    gpu_memory: Any = None


def device_for(graph: Node, device: object) -> DeviceChoice:
    choice = workers.read_device(device)
    if not any(origin(node).source.on_gpu for node in graph.sources):
        return choice
    if choice == "cpu":
        raise InvalidValueError(
            "A CuPy array is filtered on its own GPU. For the CPU, give a NumPy array."
        )
    return "gpu"


def resources_for(client: Any, options: RunOptions, *, every_gpu: bool) -> Resources:
    sizes = {"memory": options.memory, "gpu_memory": options.gpu_memory}
    memory, gpu_memory = (None if n is None else values.byte_count(n, k) for k, n in sizes.items())
    device = workers.read_device(options.device)
    return workers.resources(client, device, memory, gpu_memory, every_gpu=every_gpu)


def plan_for(
    graph: Node,
    client: Any,
    options: RunOptions,
    target: Target | None = None,
    levels: Callable[[Node], tuple[Level, ...]] = lambda root: (),
    dropped: Sequence[str] = (),
    *,
    reduction: Reduction | None = None,
    is_lazy: bool = False,
    every_gpu: bool = True,
    resources: Resources | None = None,
) -> Plan:
    """Plan a `finished` graph. Without a `target` or a `reduction`, its result is an array.

    The workers are asked for their `resources`, unless those are given.
    """
    sources, shape = [origin(node).source for node in graph.sources], graph.spec.shape
    route = values.choice(ROUTES)(options.route, "route")
    tile = None if options.tile is None else values.lengths(options.tile, "tile", len(shape))
    is_tied = is_lazy or any(is_dask(each.pixels) or each.on_gpu for each in sources)  # to one GPU
    every_gpu = every_gpu and largest_size(graph) >= _WORTH_EVERY_GPU and not is_tied
    options = options._replace(device=device_for(graph, options.device))
    resources = resources or resources_for(client, options, every_gpu=every_gpu)
    root = fused(graph)
    pass_ = Pass(root, resources, target, levels(root), reduction, is_lazy)
    return make_plan(graph, pass_, route, tile, dropped)
