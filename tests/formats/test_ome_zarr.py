"""OME-Zarr images, plates and series, in and out."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import generate
import numpy as np
import pytest
import zarr
from generate import load, snapshot, store
from images import levels, ome_attributes, ome_group, ome_zarr, plate, validated
from reference import assert_right, assert_same_bits

import pipeline as pl
from pipeline.formats import pyramids
from pipeline.storage import TileWriter

CELLS = generate.image((2, 5, 37, 42), "uint16")
LABELS = generate.image((1, 5, 37, 42), "int8")
OMERO = {
    "channels": [
        {"label": name, "color": "00FF00", "window": {"min": 0, "max": 9, "start": 1, "end": 8}}
        for name in ("LaminB1", "DAPI")
    ]
}
FIELDS = {
    key: generate.image((30, 40), "uint8", n) for n, key in enumerate(["A/1/0", "A/1/1", "B/2/0"])
}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.ome.zarr"


@pytest.mark.parametrize(
    ("given", "wanted"), [("0.4", None), ("0.5", None), ("0.4", "0.5"), ("0.5", "0.4")]
)
def test_an_image_keeps_its_metadata_and_labels(cli, given, wanted, out):
    source = ome_zarr("in.zarr", CELLS, "czyx", given, 3, LABELS, [0, 7, 8, 9], omero=OMERO)
    report = pl.open(source).gaussian("1um", channels="dapi").save(out, ome_version=wanted)
    assert report.dropped == () and validated(out).ome_zarr_version == (wanted or given)
    first, second, third = levels(out)
    steps = [{"gaussian": {"sigma": [0.5, 2, 2], "channels": [1]}}]
    assert_right(np.asarray(first.data), CELLS, steps, "czyx")
    assert (second.data.shape, third.data.shape) == ((2, 5, 19, 21), (2, 5, 10, 11))
    assert [third.scale[a] for a in "zyx"] == [2, 2, 2]
    assert [third.translation[a] for a in "zyx"] == [7, 8.75, 9.75]
    assert first.axes_units["x"] == "micrometer"
    assert ome_attributes(out)["omero"]["channels"] == OMERO["channels"]
    assert_same_bits(np.asarray(levels(out / "labels/cells")[0].data), LABELS)
    assert validated(out / "labels/cells", "ImageLabel")
    assert cli("verify", out)[0] == 0
    assert (
        pl.open(source)
        .gaussian("1um", channels=1)
        .save(out, ome_version=wanted, resume=True)
        .workers
        == 0
    )


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3"])
def test_old_versions(version, tmp_path, out):
    source = ome_zarr(tmp_path / "in.zarr", CELLS[None], "tczyx", version, 2, LABELS[None])
    with pytest.raises(ValueError, match="--spacing"):
        pl.open(source).gaussian("1um")
    pl.open(source, spacing="z=3um,y=250nm,x=250nm").save(out)
    assert validated(out).ome_zarr_version == "0.4"
    first, second = levels(out)
    assert_same_bits(np.asarray(first.data), CELLS[None])
    assert (second.scale["z"], second.scale["x"], second.axes_units["x"]) == (3, 500, "nanometer")


@pytest.mark.parametrize(
    ("axes", "shape"), [("zyx", (21, 101, 2059)), ("yxc", (531, 70, 3)), ("xy", (515, 9))]
)
@pytest.mark.parametrize("layout", [{}, {"chunks": 37, "shards": 74}])
def test_a_ramp_shows_that_each_level_lies_where_it_says(axes, shape, layout, out):
    """The mean of a ramp is its value in the middle, so each pixel must hold its own position."""
    sizes, slopes = {"z": 1.0, "y": 0.3, "x": 0.25}, {"z": 100, "y": 3, "x": -7}
    spacing = {a: f"{sizes[a]}um" for a in axes if a != "c"}

    def ramp(letters, shape, scale, shift):
        places = zip(letters, np.indices(shape, sparse=True), strict=True)
        return sum(
            i * 1e4 if a == "c" else slopes[a] * (i * scale[a] + shift[a]) for a, i in places
        )

    image = ramp(axes, shape, sizes, dict.fromkeys(axes, 0)).astype("float32")
    pl.open(image, axes=axes, spacing=spacing).save(out, **layout)
    validated(out)
    found = levels(out)
    assert len(found) > 2 and max(found[-1].data.shape) <= 256
    for level in found:
        expected = ramp(level.dims, level.data.shape, level.scale, level.translation)
        np.testing.assert_allclose(level.data, expected, atol=0.01)
    if axes == "zyx":  # z is halved only once it is as fine as the others
        assert [level.scale["z"] for level in found] == [1, 1, 1, 2, 4]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint64", "float16"])
def test_a_level_is_the_mean_of_the_filtered_pixels_that_are_valid(dtype, out):
    image = (generate.image((6, 600), "uint8") % 4).astype(dtype)
    pl.open(image, nodata=2).maximum(1).save(out, chunks=(4, 64))
    boxes = np.ma.masked_equal(image, 2).astype(float).reshape(3, 2, 300, 2).mean(axis=(1, 3))
    level = load(out / "1")
    np.testing.assert_array_equal(level == 2, boxes.mask)
    assert abs(level - boxes).max() <= 1
    assert abs(level - boxes)[abs(boxes - 2) > 0.5].max() <= 0.5


def test_levels_of_labels_hold_no_new_values(tmp_path, out):
    labels = generate.image((1, 1, 40, 40), "uint8") & 0xC0
    source = ome_zarr(tmp_path / "in.zarr", CELLS, "czyx", levels=2, labels=labels)
    for path in ("labels/cells", "labels/cells/s0"):
        with pytest.raises(ValueError, match="--categorical no"):
            pl.open(source / path).gaussian(1)
    pl.open(source / "labels/cells", categorical=False).gaussian(1)
    pl.open(source / "labels/cells").median(3).save(out)
    assert_same_bits(load(out / "1"), load(out / "0")[..., ::2, ::2])
    assert validated(out, "ImageLabel") and levels(out)[1].translation["x"] == 0


@pytest.mark.parametrize("shorter", ["", "labels/cells"])
def test_an_image_and_its_labels_get_as_many_levels(shorter, tmp_path, out):
    source = ome_zarr(tmp_path / "in.zarr", CELLS, "czyx", levels=3, labels=LABELS)
    shutil.rmtree(source / shorter / "s1")
    pl.open(source).save(out)
    assert validated(out) and len(levels(out)) == len(levels(out / "labels/cells")) == 3
    assert set(load(out / "labels/cells/2").flat) <= {1, *LABELS.flat}


def test_factors_other_than_two_are_kept():
    found = pyramids.like([(9, 100, 100), (9, 33, 34), (9, 33, 34), (4, 8, 8)], [True] * 3)
    assert list(found) == [((9, 33, 34), (1, 3, 3)), ((4, 8, 8), (2, 4, 4))]


def test_a_transformation_of_the_whole_pyramid_and_a_lower_level(tmp_path, out):
    source = ome_zarr(tmp_path / "in.zarr", CELLS[0, 0], "yx", levels=3)
    group, outer = zarr.open_group(source), [{"type": "scale", "scale": [10.0, 10.0]}]
    group.attrs["multiscales"] = [
        group.attrs["multiscales"][0] | {"coordinateTransformations": outer}
    ]
    assert pl.open(source).gaussian("5um").plan().halo == (4, 4)
    pl.open(source / "s1").save(out)
    (stated,) = ome_attributes(out)["multiscales"]
    assert stated["coordinateTransformations"] == outer
    assert [d["coordinateTransformations"][0]["scale"] for d in stated["datasets"]] == [
        [1, 1],
        [2, 2],
    ]


def test_what_a_plain_array_has_no_place_for_is_printed(cli):
    ome_zarr("in.zarr", CELLS, "czyx", levels=2, labels=LABELS, omero=OMERO)
    status, text, _ = cli("run", "in.zarr", "out.zarr", "--cluster=none")
    assert (
        status == 0 and "Dropped: channel colours; the smaller levels" in text and "labels" in text
    )
    figures = json.loads(cli("info", "out.zarr", "--json")[1])
    assert (figures["channels"], figures["spacing"]) == (["LaminB1", "DAPI"], [None, 2, 0.5, 0.5])


@pytest.mark.parametrize(
    "path", ["../secret.zarr", "/etc", "a/../../secret.zarr", "..\\x", "s3://b/x"]
)
@pytest.mark.parametrize("where", ["dataset", "label", "well", "field", "series"])
def test_a_path_cannot_lead_out_of_the_store(where, path, tmp_path, out):
    store(tmp_path / "secret.zarr", CELLS[0, 0])
    source = tmp_path / "in.zarr"
    if where in ("dataset", "label"):
        ome_zarr(source, CELLS, "czyx", labels=LABELS)
    else:
        plate(source, FIELDS)
    group, change = {
        "dataset": ("", {"multiscales": [{"datasets": [{"path": path}]}]}),
        "label": ("labels", {"labels": [path]}),
        "well": ("", {"plate": {"wells": [{"path": path}]}}),
        "field": ("A/1", {"well": {"images": [{"path": path}]}}),
        "series": ("", {"bioformats2raw.layout": 3}),
    }[where]
    (source / group / ".zattrs").write_text(json.dumps(change))
    ome_group(source / "OME", "0.4", series=[path])
    with pytest.raises(ValueError, match="leads outside"):
        pl.open(source).save(out)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_plate_is_filtered_into_a_plate(cli, version, out):
    source = plate(Path("in.zarr"), FIELDS)
    store(source / "A/1/0/tables/roi", np.arange(4.0), zarr_format=2)
    report = pl.open(source).uniform("1.5um").save(out, ome_version=version)
    assert report.images == 3 and len(list(validated(out, "HCS").well_groups)) == 2
    for key, values in FIELDS.items():
        assert_right(
            np.asarray(levels(out / key)[0].data), values, [{"uniform": {"size": 3}}], "yx"
        )
    assert (out / "A/1/0/tables/roi").exists() == (version == "0.4") == (not report.dropped)
    assert not list(out.rglob("*.partial")) and cli("verify", out)[0] == 0
    for attempt in (pl.open(source).compute, lambda: pl.open(source).save("a.tif")):
        with pytest.raises(ValueError, match=r"is a plate.*in\.zarr/A/1/0"):
            attempt()


def test_a_series_of_images_with_their_own_sizes(tmp_path, out):
    source = tmp_path / "in.zarr"
    ome_group(source, "0.4", **{"bioformats2raw.layout": 3})
    ome_group(source / "OME", "0.4")
    (source / "OME/METADATA.ome.xml").write_text(
        '<OME><Pixels SignificantBits="12" Type="uint16"/></OME>'
    )
    ome_zarr(source / "0", CELLS, "czyx")
    ome_zarr(source / "1", CELLS[0, 0], "yx")
    pl.open(source).laplace().save(out)
    assert_right(load(out / "1/0"), CELLS[0, 0], [{"laplace": {}}], "yx")
    assert validated(out / "0") and ome_attributes(out)["bioformats2raw.layout"] == 3
    assert (out / "OME/METADATA.ome.xml").read_text() == '<OME><Pixels Type="float"/></OME>'


def test_a_new_spacing_reaches_the_ome_xml_of_a_series(tmp_path, out):
    source = tmp_path / "in.zarr"
    ome_group(source, "0.4", **{"bioformats2raw.layout": 3})
    ome_group(source / "OME", "0.4")
    stated = {"PhysicalSizeX": "9", "PhysicalSizeXUnit": "mm", "PhysicalSizeZ": "7"}
    pixels = ElementTree.tostring(ElementTree.Element("Pixels", stated))
    (source / "OME/METADATA.ome.xml").write_bytes(b"<OME>%s</OME>" % pixels)
    ome_zarr(source / "0", CELLS, "czyx")
    pl.open(source, spacing="x=0.125um").save(out)
    stated |= {"PhysicalSizeX": "0.125", "PhysicalSizeXUnit": "\N{MICRO SIGN}m"}
    assert ElementTree.parse(out / "OME/METADATA.ome.xml").getroot()[0].attrib == stated


def test_a_stopped_plate_does_not_open_and_is_resumed(tmp_path, out):
    image = pl.open(plate(tmp_path / "in.zarr", FIELDS)).uniform(3)
    chunk = tmp_path / "in.zarr/B/2/0/s0/0.0"
    whole = chunk.read_bytes()
    chunk.write_bytes(b"damaged")
    with pytest.raises(pl.PipelineError, match=r"Cannot read .*B/2/0/s0"):
        image.save(out)
    chunk.write_bytes(whole)
    assert not out.exists()
    with pytest.raises(FileExistsError, match="--resume"):
        image.save(out)
    with pytest.raises(ValueError, match="its steps"):
        image.linear(2).save(out, resume=True)
    assert 0.4 < image.save(out, resume=True).resumed < 1
    image.save(tmp_path / "whole.ome.zarr")
    for key in (f"{field}/{level}" for field in FIELDS for level in "01"):
        assert_same_bits(load(out / key), load(tmp_path / "whole.ome.zarr" / key))
    assert image.save(out, resume=True).workers == 0
    zarr.open_array(tmp_path / "in.zarr/B/2/0/s0")[0] = 0
    with pytest.raises(FileExistsError, match="have changed"):
        image.save(out, resume=True)


def test_a_job_that_fails_in_its_pyramid_filters_nothing_twice(monkeypatch, tmp_path, out):
    image = pl.open(ome_zarr(tmp_path / "in.zarr", CELLS, "czyx", levels=3)).uniform(3)
    usual = TileWriter.put

    def all_but_the_last_level(self, *given):
        if self.writer.files.folder.name == "2":
            raise OSError("No space left on device")
        return usual(self, *given)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="No space"):
        patch.setattr(TileWriter, "put", all_but_the_last_level)
        image.save(out, tile=1)  # such tiles leave the levels to later passes
    assert not out.exists()
    report = image.save(out, resume=True)
    image.save(tmp_path / "whole.ome.zarr")
    assert (report.resumed, report.tiles) == (1, 0)
    assert_same_bits(load(out / "2"), load(tmp_path / "whole.ome.zarr/2"))


def test_verify_finds_a_wrong_level(cli, out):
    pl.open(ome_zarr("in.zarr", CELLS, "czyx", levels=2)).save(out)
    zarr.open_array(out / "1")[0, 0, 0, 0] += 1
    status, _, error = cli("verify", out)
    assert status == 1 and "1 is not made from the level before" in error


def test_only_an_ome_zarr_with_nothing_else_in_it_is_overwritten(tmp_path, out):
    ome_zarr(out, CELLS, "czyx", levels=2, labels=LABELS)
    (out / "labels/notes.txt").write_text("keep")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match=r"also holds labels/notes\.txt"):
        pl.open(CELLS[0]).save(out, overwrite=True)
    with pytest.raises(ValueError, match="the input"):
        pl.open(out).save(out / "more.ome.zarr")
    assert snapshot(tmp_path) == before
    (out / "labels/notes.txt").unlink()
    with pytest.raises(FileExistsError, match="also holds labels, which the input has not"):
        pl.open(CELLS[0]).save(out, overwrite=True)
    pl.open(ome_zarr(tmp_path / "in.zarr", CELLS, "czyx", labels=LABELS)).save(out, overwrite=True)
    shutil.rmtree(out / "labels")
    pl.open(CELLS[0]).save(out, overwrite=True)
    assert sorted(path.name for path in out.iterdir()) == ["0", "zarr.json"]
