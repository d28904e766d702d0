"""Modules of a user's own, for tests of how a job recognises a Python function."""

import importlib
import sys
import textwrap
from pathlib import Path

HELPER = "GAIN = {0}\ndef scale(block):\n    return block * {0}\n"


def forget():
    """Make Python import the modules afresh, as a new process would."""
    for name in [n for n in sys.modules if n.partition(".")[0] in ("mine", "helper", "lab")]:
        del sys.modules[name]
    importlib.invalidate_caches()


def imported_function(text, gain=2):
    """Write `text` to mine.py in the current folder, and return its function `f`.

    Each $ in the text stands for `gain`. The module `helper` and the package `lab`, which use the
    same gain, are written beside it.
    """
    Path("lab").mkdir(exist_ok=True)  # This package has no __init__.py.
    for path in ("helper.py", "lab/tools.py"):
        Path(path).write_text(HELPER.format(gain))
    Path("lab/steps.py").write_text("def f(b):\n    from .tools import scale\n    return scale(b)")
    Path("mine.py").write_text(textwrap.dedent(text).replace("$", str(gain)))
    forget()
    return importlib.import_module("mine").f
