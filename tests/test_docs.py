"""The manual's examples run, its links lead somewhere, and its generated page is fresh."""

import re
import runpy
from pathlib import Path

import manual
import numpy as np
import pytest
from manual import Block
from paths import ROOT

import pipeline as pl

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def python_blocks(page):
    return [block for block in manual.blocks(DOCS / page) if block.language == "python"]


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors(page):
    """Return the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_filter_reference_is_fresh():
    page = runpy.run_path(DOCS / "make_reference.py")["page"]()
    assert page == (DOCS / "filters.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name})" not in readme] == []


@pytest.mark.slow
def test_the_tutorial_runs_and_prints_what_it_shows():
    blocks = manual.blocks(DOCS / "tutorial.md")
    assert not any(map(manual.why_not, manual.shell_lines(DOCS / "tutorial.md")))
    printed = manual.run(blocks)
    assert [code for language, code in blocks if language == "text" and code not in printed] == []
    assert Path("check.png").exists()

    clean = pl.open("clean.ome.zarr").compute()
    np.testing.assert_array_equal(pl.open("again.ome.zarr").compute(), clean)
    nuclei, background = clean[10, 25::50, 25::50], clean[10, ::50, ::50]
    assert nuclei.min() > 25 and background.max() < 10


def test_the_python_examples_run():
    pages = "python.md", "steps.md", "numbers.md", "notebooks.md", "iterate.md"
    manual.run([block for page in pages for block in python_blocks(page)])
    assert all(Path(made).exists() for made in ("edges.zarr", "job.yaml", "plate.zarr"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/clusters.md",
        "docs/command-line.md",
        "docs/dashboard.md",
        "docs/failures.md",
        "docs/formats.md",
        "docs/instruments.md",
        "docs/iterate.md",
        "docs/large-images.md",
        "docs/maps.md",
        "docs/notebooks.md",
        "docs/python.md",
    ],
)
def test_a_page_runs_with_its_commands(page):
    manual.supply_inputs(ROOT / page)
    manual.run(manual.blocks(ROOT / page))


def test_the_guide_adds_a_filter_that_works():
    module = "from pipeline.steps.rank import *\nfrom pipeline.steps.rank import _Sized"
    use = """
import doctest
import pipeline as pl
pl.Image.morphological_gradient = morphological_gradient
doctest.run_docstring_examples(MorphologicalGradient.__doc__, {})  # prints only failures
print(pl.apply(np.array([1, 1, 5, 2, 2], "uint8"), "morphological_gradient:size=3").tolist())
"""
    guide = python_blocks("adding-a-filter.md")
    printed = manual.run([Block("python", module), *guide, Block("python", use)])
    assert printed == "[0, 4, 4, 3, 0]\n"
