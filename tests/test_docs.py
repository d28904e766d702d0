"""The manual's examples run, and its generated page is fresh."""

import re
import runpy
import subprocess
import sys

import pytest
from marks import slow
from paths import ROOT


def python_in(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def test_the_filter_reference_is_fresh():
    page = runpy.run_path(ROOT / "docs/make_reference.py")["page"]()
    assert page == (ROOT / "docs/filters.md").read_text(encoding="utf-8")
    assert all((ROOT / "docs" / path).exists() for path in re.findall(r"images/\S+?\.png", page))


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("python.md", "edges.zarr"),
        slow("notebooks.md", "job.yaml"),
        slow("iterate.md", "plate.zarr"),
    ],
)
def test_the_examples_of_a_page_run(page, made, tmp_path):
    subprocess.run([sys.executable, "-c", python_in(page)], cwd=tmp_path, check=True)
    assert (tmp_path / made).exists()


def test_the_guide_adds_a_filter_that_works():
    script = f"""
from pipeline.steps.rank import *
from pipeline.steps.rank import _Sized
{python_in("adding-a-filter.md")}
import pipeline as pl
print(pl.apply(np.array([1, 1, 5, 2, 2], "uint8"), "morphological_gradient:size=3").tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"[0, 4, 4, 3, 0]"
