"""Fails when Dask changes how it converts a graph of tuples into task objects."""

import operator

from dask.task_spec import Task, TaskRef

from pipeline.internals.task_graphs import as_tasks


def test_tuples_and_values_become_tasks_that_name_their_dependencies():
    graph = {"a": 2, "b": (operator.add, "a", 3), "c": Task("c", operator.neg, TaskRef("b"))}
    tasks = as_tasks(graph)
    assert [set(tasks[key].dependencies) for key in "abc"] == [set(), {"a"}, {"b"}]
    assert (tasks["a"]({}), tasks["b"]({"a": 2}), tasks["c"]({"b": 5})) == (2, 5, -5)
