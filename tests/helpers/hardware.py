"""What the machine that runs the tests has to offer."""

import functools

from pipeline.clusters import gpus
from pipeline.errors import DeviceError


@functools.cache
def why_no_gpu():
    """Return why there is no GPU, or None if there is one.

    A GPU that is present but broken counts as one, so that its tests fail and do not skip.
    """
    try:
        gpus.visible()
        gpus.require("cupy", "CuPy")
    except DeviceError as error:
        return str(error)
    return None
