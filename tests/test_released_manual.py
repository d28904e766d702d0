"""The examples of the released manual (0.1.0) still run, unchanged.

`released_manual/` holds the code blocks of each page and the example job files, exactly as they
were released. Users have copied them, so a failure here is fixed in the package and never in
those files.
"""

import re
from pathlib import Path

import manual
import pytest
from manual import Block
from paths import ROOT

RELEASED = ROOT / "tests" / "released_manual"
# What each page's examples must have written, for the pages that have any that can run here.
RESULTS = {
    "README": [
        "check.png",
        "clean.zarr",
        "smooth.zarr",
        "configs/out/demo-noisy-clean.zarr",
        "clean.ome.zarr",
        "smooth.tif",
    ],
    "command-line": ["clean/a.zarr"],
    "formats": ["slide.ome.zarr"],
    "iterate": ["plate.zarr", "smooth.zarr", "configs/out/test-card-diffused.zarr"],
    "notebooks": ["cells.ome.zarr", "check.png", "job.yaml"],
    "python": ["edges.zarr"],
}
SHELL_LINES = [
    (page.stem, line)
    for page in sorted(RELEASED.glob("*.txt"))
    for line in manual.shell_lines(page)
]
# The other lines run with their page.
OTHER_LINES = [line for page, line in SHELL_LINES if page not in RESULTS or manual.why_not(line)]

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.slow
@pytest.mark.parametrize("name", RESULTS)
def test_the_examples_of_a_page_run(name):
    page = RELEASED / f"{name}.txt"
    manual.supply_inputs(page, RELEASED / "configs")
    manual.run(manual.blocks(page))
    assert [path for path in RESULTS[name] if not Path(path).exists()] == []


@pytest.mark.parametrize("line", OTHER_LINES)
def test_a_command_that_needs_more_than_this_machine(line):
    assert manual.why_not(line), "this line can run, so add its page to RESULTS"
    pytest.skip(manual.why_not(line))


def test_the_options_of_those_commands_still_exist():
    ours = [line.partition("pipeline run")[2] for line in OTHER_LINES]
    ours += [line for line in OTHER_LINES if line.startswith("--")]
    options = set(re.findall(r"--[\w-]+", " ".join(ours)))
    assert "--cluster-option" in options
    assert options <= set(re.findall(r"--[\w-]+", manual.run([Block("bash", "pipeline run -h")])))


@pytest.mark.parametrize(
    "line",
    [
        "pipeline schema",
        "pipeline filters",
        "pipeline doctor",
        pytest.param("pipeline demo", marks=pytest.mark.slow),
        pytest.param("pipeline batch configs/classic.yaml", marks=pytest.mark.slow),
        pytest.param("pipeline batch configs/edges.yaml", marks=pytest.mark.slow),
    ],
)
def test_a_command_from_a_table_or_a_job_file_runs(line):
    manual.supply_configs(RELEASED / "configs")
    assert manual.run([Block("bash", line)])


def test_the_guide_adds_a_filter_that_works():
    """The guide edits a private module, in which the class `Primitive` was then called `Op`."""
    module = """
from pipeline.steps.morphology import *
from pipeline.steps.morphology import _Sized
Op = Primitive
"""
    use = """
import pipeline as pl
print(pl.apply(np.array([1, 1, 5, 2, 2], "uint8"), "morphological_gradient:size=3").tolist())
"""
    guide = manual.blocks(RELEASED / "adding-a-filter.txt")
    printed = manual.run([Block("python", module), *guide, Block("python", use)])
    assert printed == "[0, 4, 4, 3, 0]\n"
