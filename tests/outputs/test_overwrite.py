"""What an overwrite may delete, and what is refused before any work."""

import json
import shutil
from pathlib import Path

import generate
import numpy as np
import pytest
import zarr
from generate import load, snapshot, store
from images import ome_zarr, plate
from marks import slow
from reference import assert_same_bits
from web_server import serving

import pipeline as pl

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

IMAGE = generate.image((20, 30), "uint8") // 2
LABELS = IMAGE // 16
OUT = "out.ome.zarr"


@pytest.fixture(params=["with a list of members", "as in format 1"])
def save(request):
    """Return a function that saves the old output, as this release or as format 1 would."""

    def save(source, output):
        pl.open(source).save(output, ome_version="0.5" if output == OUT else None)
        for path in Path(output).rglob("zarr.json") if "format 1" in request.param else ():
            stated = json.loads(path.read_text())
            attributes = stated["attributes"]
            if isinstance(record := attributes.get("halo_pipeline"), str):
                record = {k: v for k, v in json.loads(record).items() if k != "members"}
                attributes["halo_pipeline"] = json.dumps(record)
            elif record:
                del record["members"]
            path.write_text(json.dumps(stated))

    return save


def assert_refused(source, output, says):
    before, told = snapshot(Path()), []
    with pytest.raises(FileExistsError, match=says):
        pl.open(source).save(output, overwrite=True, progress=lambda *done: told.append(done))
    assert snapshot(Path()) == before and not told


@pytest.mark.parametrize("namesake", ["segmentation", "in.zarr/segmentation"])
@pytest.mark.parametrize("added", ["segmentation", "segmentation/nuclei", "0/segmentation"])
def test_an_added_array_is_kept_whatever_lies_by_the_input(save, namesake, added):
    save(ome_zarr("in.zarr", IMAGE, "yx", "0.5"), OUT)
    store(f"{OUT}/{added}", LABELS)
    store(namesake, LABELS + 1)
    assert_refused("in.zarr", OUT, "also holds (0/)?segmentation")


@pytest.mark.parametrize("where", ["segmentation", slow("A/1/segmentation"), "A/1/0/labels"])
def test_so_is_one_in_a_plate(save, where):
    save(plate("in.zarr", {"A/1/0": IMAGE}, "0.5"), OUT)
    pl.open("in.zarr").linear(2).save(OUT, overwrite=True)
    shutil.rmtree(OUT)
    save("in.zarr", OUT)
    ome_zarr(f"{OUT}/{where}", LABELS, "yx", "0.5")
    ome_zarr(f"in.zarr/{where}", LABELS + 1, "yx", "0.5")
    assert_refused("in.zarr", OUT, f"also holds {where}")


def test_copied_labels_are_replaced_but_corrected_ones_are_kept(save):
    save(ome_zarr("in.zarr", IMAGE, "yx", "0.5", levels=2, labels=LABELS), OUT)
    shutil.copytree(OUT, "corrected.ome.zarr")
    zarr.open_array("corrected.ome.zarr/labels/cells/0")[:9] = 7
    assert_refused("in.zarr", "corrected.ome.zarr", "labels/cells.* (changed|differs)")
    pl.open("in.zarr").linear(2).save(OUT, overwrite=True)
    assert_same_bits(load(f"{OUT}/0"), IMAGE * 2)
    assert_same_bits(load(f"{OUT}/labels/cells/0"), LABELS)


def test_a_renumbered_or_annotated_label_is_kept_though_no_file_changes_size(save):
    save(ome_zarr("in.zarr", IMAGE, "yx", "0.5", labels=np.full_like(LABELS, 6)), OUT)
    shutil.copytree(OUT, "annotated.ome.zarr")
    zarr.open_array(f"{OUT}/labels/cells/0")[...] = 7
    labels = zarr.open_group("annotated.ome.zarr/labels/cells")
    notes = {"image-label": {"properties": [{"label-value": 6, "class": "mitotic"}]}}
    labels.attrs["ome"] = labels.attrs["ome"] | notes
    for edited in (OUT, "annotated.ome.zarr"):
        assert_refused("in.zarr", edited, "labels/cells.* (changed|differs)")


def test_labels_that_a_job_copied_follow_a_change_of_the_inputs():
    pl.open(ome_zarr("in.zarr", IMAGE, "yx", labels=LABELS)).save(OUT)
    zarr.open_array("in.zarr/labels/cells/s0")[...] = LABELS + 1
    pl.open("in.zarr").save(OUT, overwrite=True)
    assert_same_bits(load(f"{OUT}/labels/cells/0"), LABELS + 1)


def test_a_damaged_image_can_be_replaced(save):
    save(ome_zarr("in.zarr", IMAGE, "yx", "0.5"), OUT)
    Path(f"{OUT}/0/c/0/0").write_bytes(b"damaged")
    pl.open("in.zarr").save(OUT, overwrite=True)
    assert_same_bits(load(f"{OUT}/0"), IMAGE)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_variable_that_was_added_to_an_xarray_store_is_kept(save):
    xr = pytest.importorskip("xarray")
    given = xr.Dataset({"t": (("y", "x"), IMAGE)}, {"x": np.arange(30.0)})
    given.to_zarr("in.zarr", consolidated=False)
    save("in.zarr", "out.zarr")
    shutil.copytree("out.zarr", "mine.zarr")
    store("mine.zarr/segmentation", LABELS, dimension_names=("y", "x"))
    store("segmentation", LABELS)
    assert_refused("in.zarr", "mine.zarr", "also holds segmentation")
    pl.open("in.zarr").linear(2).save("out.zarr", overwrite=True)
    assert_same_bits(load("out.zarr/t"), IMAGE * 2)


@pytest.mark.parametrize(
    "names",
    [
        *(f"a.tif a.{end}" for end in "tfw tifw TFW wld prj rpb tif.vat.dbf tif.OVR".split()),
        *("a.tif a_RPC.TXT", "a.tiff a.tfw", "A.TIF a.tfw", "a.ome.tif a.ome.tfw"),
        *(f"a.png a.{end}" for end in "pgw pngw wld png.aux.xml".split()),
    ],
)
def test_a_sidecar_that_would_describe_the_new_output_is_refused(names):
    output, sidecar = names.split()
    Path(sidecar).write_text("10\n0\n0\n-10\n5\n5\n")
    assert_refused(IMAGE, output, f"would apply {sidecar} ")


def test_files_of_other_programs_and_images_are_no_obstacle():
    pl.open(IMAGE).save("a.png")
    for name in ("a.pgw", "a.prj", "a.aux", "a.tab", "roads.shp", "roads.prj"):
        Path(name).write_text("10\n0\n0\n-10\n5\n5\n")
    for output in ("a.tif", "roads.tif", f"{'n' * 251}.tif"):
        pl.open("a.png").save(output)
    Path("b.aux").write_bytes(b"EHFA_HEADER_TAG\0")
    assert_refused(IMAGE, "b.tif", r"would apply b\.aux")


@pytest.mark.parametrize("protected", ["a.zarr", "a.zarr/c/0", "a.zarr/zarr.json", "a.tif"])
def test_a_read_only_output_is_refused(protected):
    pl.open(IMAGE).save(output := protected.partition("/")[0])
    mode = Path(protected).stat().st_mode
    Path(protected).chmod(mode & ~0o222)
    assert_refused(IMAGE, output, "is read-only")
    Path(protected).chmod(mode)


@pytest.mark.parametrize("name", ["a.zarr", "a.tif"])
def test_an_output_that_a_web_server_gives_as_the_input_is_refused(name):
    pl.open(IMAGE).save(name)
    pl.open(IMAGE).save(f"other/{name}")
    before = snapshot(Path())
    with serving(Path.cwd()) as server:
        server.has_ranges = False
        image = pl.open(f"{server.url}/{name}").linear(2)
        with pytest.raises(ValueError, match="under another name"):
            image.save(name, overwrite=True)
        assert snapshot(Path()) == before
        image.save(f"other/{name}", overwrite=True)
    assert_same_bits(pl.open(f"other/{name}").compute(), IMAGE * 2)
