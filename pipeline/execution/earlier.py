"""The passes that come before a job's last one. Each runs when its result is first needed."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.backends import Counts
from pipeline.backends.coarse import UnfitError
from pipeline.core.dtypes import Array
from pipeline.core.geometry import slices
from pipeline.diagnostics.meter import TileResult
from pipeline.diagnostics.passes import PROJECTING, Role
from pipeline.execution.stored import PassResult, TemporaryStorage, Written
from pipeline.formats import Source
from pipeline.graph import Node, Read
from pipeline.graph.coarse_blur import CoarseBlur, Coarsening
from pipeline.graph.objects.pieces import Renumber
from pipeline.graph.store import Store
from pipeline.plan import PassPlan, coarse_grids
from pipeline.plan.stand_ins import Kept, PendingStore
from pipeline.storage import listing

if TYPE_CHECKING:
    from pipeline.execution.runner import Runner

_COARSENING = Role("tiles", doing="reducing the image for a wide blur")


class KnownValues:
    """The statistics that steps need, by the key of their node. These last as long as the job."""

    def __init__(self) -> None:
        self.found: dict[int, Any] = {}

    def recall(self, key: int, device: str) -> Any:
        """The value if it need not be found again, and else None."""
        return self.found.get(key)

    def keep(self, key: int, device: str, value: Any) -> None:
        self.found[key] = value


class EarlierPasses:
    """A save replaces `known` and `storage` by ones that a resumed job can find again."""

    def __init__(self, runner: "Runner", known: KnownValues) -> None:
        self._runner, self._plans, self.known = runner, runner.plan._earlier, known
        self.storage = TemporaryStorage(outlives_job=runner.plan._main.pass_.is_lazy)
        self.state: Source | None = None  # what the last loop has left
        self._results: dict[int, Any] = {}  # by the key of the node that needs each

    def completed(self, plan: PassPlan) -> PassPlan:
        """The plan with what its nodes need of earlier passes, which run now if they have not."""
        unfit = list[UnfitError]()

        def change(node: Node) -> Node:
            if node.op.reduction and isinstance(node.op, CoarseBlur):
                cells = self._result(node.key)
                unfit.extend([cells] if isinstance(cells, UnfitError) else [])
                return node.op.completed(node, cells)
            if node.op.reduction:
                return node.with_op(node.op.with_value(self._result(node.key)))
            if isinstance(node.op, Kept | PendingStore):
                return node.with_op(Read(self._result(node.key).source))
            if isinstance(node.op, Renumber) and not node.op.results:
                return node.with_op(node.op.with_value(self._result(node.inputs[0].key).results))
            return node

        if not _needs(plan):
            return plan
        pass_ = plan.pass_.rewritten(change)
        if unfit:
            return coarse_grids.plan_with_halos(pass_, unfit[0])
        return dataclasses.replace(plan, pass_=pass_)

    def check(self) -> None:
        """Call it after the last pass, before its result is trusted."""
        for image in self._results.values():
            if isinstance(image, PassResult):
                image.check()

    def close(self) -> None:
        self._results.clear()
        self.storage.close()
        del self._runner  # The cycle would keep the job's pixels alive.

    def _result(self, key: int) -> Any:
        if key in self._results:
            return self._results[key]
        result: Any
        runner, plan = self._runner, self._plans[key]
        if self.state:
            plan = dataclasses.replace(plan, pass_=plan.pass_.reading(self.state))
        if not (reduction := plan.pass_.reduction):
            store = plan.pass_.store
            result = self._stored(plan, store) if store else self._run(plan, PROJECTING)
        elif isinstance(reduction, Coarsening):  # A grid is too large to keep for a later job.
            result = runner.reduce(plan, _COARSENING)
        elif (result := self.known.recall(key, runner.plan.device)) is None:
            result = runner.reduce(plan)
            self.known.keep(key, runner.plan.device, result)
        else:
            self._skip(plan)
        self._results[key] = result
        self._drop_spent()
        return result

    def _stored(self, plan: PassPlan, store: Store) -> PassResult:
        if not (stored := self.storage.recall(store.name, store.shape, plan.pass_.dtype)):
            return self._run(self.completed(plan), Role("tiles", doing=store.doing), store)
        self._skip(plan)
        return stored

    def _run(self, plan: PassPlan, role: Role, store: Store | None = None) -> PassResult:
        """Run a pass whose image is kept, and collect the table that goes with it."""
        shape, dtype, digests, with_gaps = plan.pass_.shape, plan.pass_.dtype, [], []
        writers = [self.storage.new(shape, dtype, store.chunks)] if store and store.chunks else []
        array: Array = None if writers else np.empty(shape, dtype)
        if writers:
            self.storage.check_shared(self._runner.client, self._runner.plan._resources, writers[0])

        def scan(_: object, use: Callable[[Any], None] = lambda summary: None) -> None:
            def on_tile(result: TileResult) -> None:
                if result.pixels is not None:
                    array[slices(result.box)] = result.pixels
                digests.append(result.written)
                if writers and result.gaps:
                    with_gaps.append(result._replace(counts=Counts()))
                for summary in result.counts.summaries:
                    use(summary)

            name = "objects" if store else None
            self._runner.run_pass(plan, on_tile, writers=writers, out=array, role=role, name=name)

        results = None
        if store and store.table:
            results = store.table.run(scan)
        else:
            scan(None)
        if not (store and writers):
            return PassResult(Source(array), results)
        image = Written(writers[0].files, listing.total(digests))
        return self.storage.keep(store.name, image, results, with_gaps)

    def _drop_spent(self) -> None:
        """Free the results that no pass will read any more."""
        job = self._runner.plan
        wanted = {key for each in job._passes[len(self._plans) :] for key in _needs(each)}
        for key, plan in [*self._plans.items()][::-1]:  # Each is listed after those that it needs.
            if key in wanted:
                wanted.update(() if key in self._results else _needs(plan))
                continue
            if key not in self._results:  # An earlier run has done the passes that needed it.
                self._skip(plan)
            elif isinstance(image := self._results[key], PassResult) and image.arrays:
                image.check()
                self.storage.drop(image)
            self._results[key] = None

    def _skip(self, plan: PassPlan) -> None:
        monitor, pass_ = self._runner.monitor, plan.pass_
        if pass_.store:
            monitor.keep_pass(math.prod(pass_.shape))
        else:
            count = pass_.reduction.passes if pass_.reduction else 1
            monitor.passes.keep("tiles", count * math.prod(pass_.shape))


def _needs(plan: PassPlan) -> list[int]:
    """The keys of the earlier passes whose results a pass takes."""
    nodes = plan.pass_.root.nodes
    return [
        node.key for node in nodes if node.op.reduction or isinstance(node.op, Kept | PendingStore)
    ]
