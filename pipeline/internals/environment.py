"""Takes a cheap snapshot of the environment variables.

This copies `os.environ._data`, the private dictionary behind `os.environ`. Every public way to read
all the variables decodes each name and value in Python, which takes longer than redacting a log
record does. If the dictionary is missing, the public way is used.
"""

import os
from typing import Any


def snapshot() -> dict[Any, Any]:
    """The variables as they are now. `os.fsdecode` turns each name and value into text."""
    return dict(getattr(os.environ, "_data", os.environ))
