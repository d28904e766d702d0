"""The kernels for objects, from the back end that holds the array. Both give the same bits."""

from typing import Any

from pipeline.core.dtypes import Array, is_cupy


def kernels_for(array: Array) -> Any:
    if is_cupy(array):
        from pipeline.backends.cuda import object_launches

        return object_launches
    from pipeline.backends.cpu import objects

    return objects
