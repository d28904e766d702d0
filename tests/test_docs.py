"""The manual's examples run, its links lead somewhere, and its generated page is fresh."""

import re
import runpy
from pathlib import Path

import manual
import numpy as np
import pandas
import pytest
import tifffile
import zarr
from manual import Block
from paths import ROOT
from scipy import ndimage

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
        "docs/deconvolution.md",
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


def run_page(name, *commands):
    """Run a page, which must show these commands."""
    assert set(commands) <= set(manual.shell_lines(DOCS / name))
    manual.supply_inputs(DOCS / name)
    manual.run(manual.blocks(DOCS / name))


def largest_level(path):
    group = zarr.open_group(path, mode="r")
    return group[group.attrs["multiscales"][0]["datasets"][0]["path"]][...]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.slow
def test_the_arithmetic_page_gives_the_index_and_the_mask_of_the_whole_image():
    rasterio, filters = pytest.importorskip("rasterio"), pytest.importorskip("skimage.filters")
    run_page(
        "arithmetic.md",
        "pipeline run scene.tif ndvi.tif 'calc:expression=(B08-B04)/(B08+B04)' gaussian:sigma=20m",
        "pipeline run cells.ome.zarr mask.ome.zarr channel:name=Dapi gaussian:sigma=1um "
        "threshold:value=otsu",
    )
    with rasterio.open("scene.tif") as scene, rasterio.open("ndvi.tif") as ndvi:
        red, infrared = scene.read().astype(float)
        index = (infrared - red) / (infrared + red)
        assert_close(ndvi.read(1), ndimage.gaussian_filter(index, 20 / scene.res[0]))
        assert (ndvi.count, ndvi.crs, ndvi.transform) == (1, scene.crs, scene.transform)

    smooth = ndimage.gaussian_filter(largest_level("cells.ome.zarr")[1].astype(float), (0.5, 2, 2))
    mask = smooth > filters.threshold_otsu(smooth)
    assert mask[60, 16, 16] and not mask[0].any()
    np.testing.assert_array_equal(largest_level("mask.ome.zarr"), mask)

    dark, flat = tifffile.imread("dark.tif"), tifffile.imread("flat.tif")
    for name in "ab":
        even = (largest_level(f"stacks/{name}.ome.zarr").astype(float) - dark) / flat
        tissue = tifffile.imread(f"masks/{name}.tif")
        assert_close(largest_level(f"even/{name}.ome.zarr"), even * tissue)


@pytest.mark.slow
def test_the_objects_page_finds_and_measures_the_stained_region():
    run_page("objects.md")
    table, labels = pandas.read_csv("nuclei.csv"), largest_level("cells.ome.zarr/labels/nuclei")[0]
    assert table["pixels"].sum() == (labels > 0).sum() == pytest.approx(40 * 16 * 16, rel=0.15)
    dapi = largest_level("cells.ome.zarr")[1]
    np.testing.assert_allclose(table["mean_Dapi"], ndimage.mean(dapi, labels, table["label"]))


@pytest.mark.slow
def test_the_geometry_page_gives_the_projection_of_the_whole_image():
    run_page(
        "geometry.md",
        "pipeline run raw.ome.zarr mip.ome.zarr 'calc:expression=(image-dark)/flat' "
        "deskew:angle=31.8 project:method=max,along=z --with dark=dark.tif --with flat=flat.tif",
    )
    raw = largest_level("raw.ome.zarr").astype(float)
    even = (raw - tifffile.imread("dark.tif")) / tifffile.imread("flat.tif")
    shift = 2 * np.cos(np.radians(31.8)) / 0.5  # pixels for each plane
    planes, height, width = raw.shape
    shape = planes, height, width + int(np.ceil(shift * (planes - 1)))
    matrix = [[1, 0, 0], [0, 1, 0], [-shift, 0, 1]]
    deskewed = ndimage.affine_transform(even, matrix, output_shape=shape, order=1)
    assert_close(largest_level("mip.ome.zarr"), deskewed.max(axis=0))


@pytest.mark.slow
def test_the_models_page_gives_the_scores_of_the_whole_image():
    run_page("models.md")
    cells = largest_level("cells.ome.zarr").astype(float)
    low, high = np.percentile(cells, (1, 99.8), axis=(1, 2, 3), keepdims=True)
    scores = np.tensordot(np.load("weights.npy"), (cells - low) / (high - low), axes=1)
    assert_close(largest_level("scores.ome.zarr"), scores)


@pytest.mark.slow
def test_the_pytorch_example_gives_the_result_of_the_whole_image():
    torch = pytest.importorskip("torch", reason="PyTorch is no dependency, and is not installed")
    run_page("models.md")
    cells, state = pl.open("cells.ome.zarr").normalize().compute(), torch.load("weights.pt")
    whole = torch.nn.functional.conv3d(torch.from_numpy(cells)[None], **state, padding=2)
    assert_close(largest_level("classes.ome.zarr"), whole[0].numpy())


def test_the_guide_adds_a_filter_that_works():
    module = "from pipeline.steps.morphology import *\nfrom pipeline.steps.morphology import _Sized"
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
