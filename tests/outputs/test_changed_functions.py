"""A job with a Python function is skipped or resumed only if its result is known to be the same."""

import sys
import textwrap
from pathlib import Path

import generate
import pytest
from generate import load, stopped, store
from ports import CLOSED
from reference import assert_same_bits
from user_modules import HELPER, forget, imported_function

import pipeline as pl
from pipeline.errors import PipelineWarning
from pipeline.outputs import module_origins
from pipeline.outputs.function_digest import identify

IMAGE = generate.image((32, 32), "float32")
HOW = {"tile": 16, "device": "cpu", "resume": True}


@pytest.fixture
def function(tmp_path, monkeypatch, in_an_empty_folder):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield imported_function
    forget()


KNOWN = {
    "import in the body": "def f(b):\n  import helper\n  return helper.scale(b)",
    "from in the body": "def f(b):\n  from helper import scale as s\n  return s(b)",
    "submodule in the body": "def f(b):\n  from lab import tools\n  return b * tools.GAIN",
    "dotted import": "def f(b):\n  import lab.tools\n  return lab.tools.scale(b)",
    "relative import": "from lab.steps import f",
    "import in a method": """
        class Scaler:
            def __call__(self, b):
                import helper
                return b * helper.GAIN
        f = Scaler()""",
    "namespace package": "import lab.tools\nf = lambda b: lab.tools.scale(b)",
    "module passed on": "import helper\ng = lambda b, m: b * m.GAIN\nf = lambda b: g(b, helper)",
    "module as a default": "import helper\nf = lambda b, m=helper: b * m.GAIN",
    "module in a list": "import helper\nALL = [helper]\nf = lambda b: ALL[0].scale(b)",
    "attribute of a function": "f = lambda b: b * f.gain\nf.gain = $",
    "closure": "f = (lambda gain: lambda b: b * gain)($)",
    "getattr on an object": """
        import types
        S = types.SimpleNamespace(gain=$)
        f = lambda b: b * getattr(S, "gain")""",
    "decorator with settings": """
        import functools
        class Scaled:
            def __init__(self, inner, gain):
                functools.update_wrapper(self, inner)
                self.gain = gain
            def __call__(self, b):
                return self.__wrapped__(b) * self.gain
        f = Scaled(lambda b: b, $)""",
    "decorated method": """
        import numpy as np
        class Scaler:
            def __init__(self, gain):
                self.gain = gain
            @np.errstate(divide="ignore")
            def run(self, b):
                return b * self.gain
        f = Scaler($).run""",
    "partial with a name": """
        import functools
        scale = lambda b, gain: b * gain
        f = functools.update_wrapper(functools.partial(scale, gain=$), scale)""",
    "dataclass and enum": """
        import dataclasses, enum, logging
        import numpy as np
        class Kind(enum.Enum):
            A = $
        @dataclasses.dataclass(frozen=True)
        class Scaler:
            kind: Kind = Kind.A
            def __call__(self, b):
                logging.getLogger("a").debug("Scaling a block.")
                return np.multiply(b, self.kind.value)
        f = Scaler()""",
    "value read at import": """
        import pathlib
        pathlib.Path("gain.txt").write_text("$")
        GAIN = float(open("gain.txt").read())
        f = lambda b: b * GAIN""",
}


@pytest.mark.parametrize("text", KNOWN.values(), ids=KNOWN)
def test_a_digest_changes_with_what_the_function_uses(function, text):
    first = identify(function(text))
    assert first.why_unknown is None
    (used := function(f"{textwrap.dedent(text)}\nUNUSED = 1"))(IMAGE)
    assert identify(used) == first
    assert identify(function(text, gain=3)).digest not in (None, first.digest)


UNKNOWN = {
    "uses open": "f = lambda b: b * float(open('gain').read())",
    "uses load": "import numpy as np\nf = lambda b: b * np.load(str(b.size))",
    "uses loadtxt": "from numpy import loadtxt as get\nf = lambda b: b * get('gain')",
    "uses imread": "def f(b):\n  from tifffile import imread as get\n  return b * get('flat')",
    "the path ./gain": "import numpy as np\nf = lambda b: np.any_reader('./gain')",
    "the path gain": "import pathlib\nP = pathlib.Path('gain')\nf = lambda b: str(P)",
    "a .onnx file": "import numpy as np\nf = lambda b: np.any_model(f'{b.ndim}d.onnx')",
    "a URL": f"import numpy as np\nf = lambda b: np.any_model('https://{CLOSED}/?key=hunter2')",
    "uses os": "from os import environ\nf = lambda b: b * float(environ['GAIN'])",
    "uses subprocess": "def f(b):\n  import subprocess\n  return b",
    "uses eval": "f = lambda b: eval('b * GAIN')",
    "uses globals": "f = lambda b: b * globals()['GAIN']",
    "uses __import__": "f = lambda b: __import__('helper').scale(b)",
    "uses importlib": "from importlib import import_module as i\nf = lambda b: i('helper')",
    "uses sys": "import sys\nf = lambda b: sys.modules['helper'].scale(b)",
    "uses getattr": "import helper\nf = lambda b: getattr(helper, 'sc' + 'ale')(b)",
    "imports absent": "def f(b):\n  import absent\n  return b",
    "cannot be pickled": "import threading\nL = threading.Lock()\nf = lambda b: L and b",
}


@pytest.mark.parametrize("why", UNKNOWN)
def test_a_function_that_reaches_outside_has_none(function, why):
    Path("gain").write_text("2")
    found = identify(function(UNKNOWN[why]))
    assert found.digest is None and why in found.why_unknown and "hunter" not in found.why_unknown


def test_a_file_that_is_newer_than_its_module_counts_too(function):
    """Workers would import the edited file, although this process still has the old module."""
    f = function("from helper import scale as f")
    before = identify(f)
    Path("helper.py").write_text(HELPER.format(3))
    assert identify(f).digest != before.digest


@pytest.mark.parametrize(("upgraded", "says"), [("tifffile", "tifffile=99"), ("numpy", "digest")])
def test_installed_packages_count_by_version(function, monkeypatch, upgraded, says):
    f = function("def f(b):\n  import tifffile\n  return b")
    source, usual = store("in.zarr", IMAGE), module_origins._installed
    pl.open(source).map(f).save("out.zarr", **HOW)
    monkeypatch.setattr(
        module_origins, "_installed", lambda name: ("99", ()) if name == upgraded else usual(name)
    )
    with pytest.raises(FileExistsError, match=says):
        pl.open(source).map(f).save("out.zarr", **HOW)


def test_an_edited_helper_is_neither_resumed_nor_skipped(function):
    def image(gain):
        return pl.open("in.zarr").map(function(KNOWN["import in the body"], gain))

    store("in.zarr", IMAGE)
    stopped(image(2), "out.zarr", 0.5, **HOW)
    with pytest.raises(ValueError, match="its steps have map"):
        image(3).save("out.zarr", **HOW)
    assert image(2).save("out.zarr", **HOW).resumed == 0.5
    with pytest.raises(FileExistsError, match="its steps have map"):
        image(3).save("out.zarr", **HOW)
    assert image(2).save("out.zarr", **HOW).workers == 0


def test_a_function_that_reads_a_file_runs_again_and_says_why(function):
    image = pl.open(store("in.zarr", IMAGE)).map(function(UNKNOWN["uses open"]))
    Path("gain").write_text("2")
    stopped(image, "out.zarr", 0.5, tile=16, device="cpu")
    Path("gain").write_text("3")
    with pytest.warns(PipelineWarning, match="cannot be resumed or skipped: .* uses open"):
        image.save("out.zarr", **HOW)
    assert_same_bits(load("out.zarr"), IMAGE * 3)
    with pytest.raises(FileExistsError, match=r"left alone: .* uses open"):
        image.save("out.zarr", **HOW)
