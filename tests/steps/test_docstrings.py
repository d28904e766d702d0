"""Every step's method has a full docstring. pytest runs the examples in them as doctests."""

import doctest
import inspect
import re
import subprocess
import sys

import pytest

import pipeline as pl
from pipeline.steps import catalogue

# `keep` and `use` are no methods, and `calc` has one of its own, with the other images as keywords.
every_step = pytest.mark.parametrize("name", sorted(catalogue().keys() - {"keep", "use", "calc"}))


@every_step
def test_a_method_has_a_summary_and_the_usual_sections(name):
    doc = inspect.getdoc(getattr(pl.Image, name))
    assert re.match(r"[A-Z].*\.\n\n", doc)
    headings = re.findall(r"(?m)^(\w+)\n-+$", doc)
    assert [each for each in headings if each != "References"] == [
        "Parameters",
        "Returns",
        "Examples",
    ]


@every_step
def test_a_method_documents_each_parameter_in_order(name):
    method = getattr(pl.Image, name)
    _, *parameters = inspect.signature(method).parameters.values()
    documented = re.findall(r"(?m)^(\w+) : (.+)\n    \S", inspect.getdoc(method))
    assert [(key, kind.endswith(", optional")) for key, kind in documented] == [
        (each.name, each.default is not each.empty) for each in parameters
    ]


@every_step
def test_doctest_finds_an_example_that_calls_the_method(name):
    tests = doctest.DocTestFinder().find(inspect.getmodule(catalogue()[name]))
    (test,) = (each for each in tests if each.name.endswith(f"Methods.{name}"))
    assert any(f".{name}(" in example.source and example.want for example in test.examples)


def test_the_short_form_has_inherited_parameters_but_no_shared_ones():
    summary, _, *lines = inspect.getdoc(catalogue()["percentile"]).splitlines()
    assert pl.Image.percentile.__doc__.startswith(summary)
    assert [line.partition(":")[0] for line in lines] == [
        "q",
        "size",
        "radius",
        "footprint",
        "origin",
    ]


def test_the_package_imports_without_docstrings():
    script = "import pipeline as pl; pl.Image.gaussian"
    subprocess.run([sys.executable, "-B", "-OO", "-c", script], check=True)
