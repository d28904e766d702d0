"""The executor, on small task graphs."""

import operator
import threading

import pytest
from dask.task_spec import Alias, Task, TaskRef

from pipeline.execution.executor import Executor, TaskGraph
from pipeline.execution.schedulers import Threads
from pipeline.plan import Resources

BOX = (range(1),)


def run(graphs, limit):
    scheduler, results = Threads(Resources("cpu", "", ("0",), 4, 10**9, is_local=True)), []
    try:
        Executor(scheduler, lambda _: None).run(graphs, "job", lambda *_: limit, results.append)
    finally:
        scheduler.close()
    return sorted(results)


def window(name, tasks, addends):
    """A graph whose outputs each add a number to the task "shared"."""
    outputs = {(name, n): Task((name, n), operator.add, TaskRef("shared"), n) for n in addends}
    return TaskGraph(tasks | outputs, dict.fromkeys(outputs, BOX))


@pytest.mark.parametrize("limit", range(1, 7))
def test_windows_may_have_a_key_in_common(limit):
    plain = {"shared": Task("shared", int, "10")}
    fused = {"fused": Task("fused", int, "10"), "shared": Alias("shared", "fused")}
    graphs = [window("a", plain, [1, 2]), window("b", fused, [3, 4, 5]), window("c", plain, [6])]
    assert run(graphs, limit) == [11, 12, 13, 14, 15, 16]


def test_graphs_are_built_only_as_tiles_end():
    ended, lock, ahead = [], threading.Lock(), []

    def tile(number):
        with lock:
            ended.append(number)
        return number

    def graphs():
        for number in range(200):
            ahead.append(number - len(ended))
            yield TaskGraph(
                {("t", number): Task(("t", number), tile, number)}, {("t", number): BOX}
            )

    assert run(graphs(), 3) == list(range(200))
    assert max(ahead) < 3
