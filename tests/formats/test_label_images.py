"""A result that is saved to IMAGE/labels/NAME is a label image that lies on its image."""

import json
import shutil

import generate
import numpy as np
import pytest
import tifffile
import zarr
from generate import load, snapshot
from images import ome_attributes, ome_group, ome_zarr, validated

import pipeline as pl

CELLS = generate.image((2, 6, 41, 50), "uint16")
LIMIT = int(np.median(CELLS))
MASK = (CELLS[1] > LIMIT).astype("uint8")
LABELS = (CELLS[0] % 7).astype("uint32")
SHIFT = [0, 10.0, 20.0, 30.0]  # The pixels measure 2 x 0.5 x 0.5 micrometres.


@pytest.fixture
def image(tmp_path):
    return ome_zarr(tmp_path / "cells.zarr", CELLS, "czyx", "0.5", levels=3, shift=SHIFT)


def grid(labels, level=0):
    (stated,) = ome_attributes(labels)["multiscales"]
    steps = {
        s["type"]: s[s["type"]] for s in stated["datasets"][level]["coordinateTransformations"]
    }
    return steps["scale"], steps.get("translation", [0] * len(steps["scale"]))


def without(files, folder):
    return {path: data for path, data in files.items() if not path.is_relative_to(folder)}


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_mask_is_added_with_its_pyramid_and_nothing_else_changes(version, tmp_path, cli):
    window = {"min": 0, "max": 9, "start": 0, "end": 9}
    omero = {"channels": [{"color": "FF0000", "window": window}] * 2}
    image = ome_zarr(tmp_path / "a", CELLS, "czyx", version, 3, CELLS % 3, omero=omero, note="x")
    (image / "tables").mkdir()
    before, out = snapshot(image), image / "labels/nuclei"
    report = pl.open(image).channel(1).threshold(LIMIT).save(out)
    assert report.dropped == () and report.shape == MASK.shape

    listing = image / "labels" / ("zarr.json" if version == "0.5" else ".zattrs")
    assert without(without(snapshot(image), out), listing) == without(before, listing)
    assert ome_attributes(image / "labels")["labels"] == ["cells", "nuclei"]
    assert validated(out, "ImageLabel") and validated(image / "labels", "Labels")
    stated, group = ome_attributes(out), zarr.open_group(out, mode="r")
    assert group.metadata.zarr_format == (3 if version == "0.5" else 2)
    assert stated["image-label"]["source"] == {"image": "../../"}
    assert not stated.keys() & {"omero", "note"} and sorted(group) == ["0", "1", "2"]
    assert stated["multiscales"][0]["axes"] == ome_attributes(image)["multiscales"][0]["axes"]
    for level in range(3):
        assert group[str(level)].shape == (1, *load(image / f"s{level}").shape[1:])
    assert np.array_equal(load(out / "0")[0], MASK)
    padded = np.pad(MASK, [(0, 0), (0, 1), (0, 0)])
    assert np.array_equal(load(out / "1")[0], padded.reshape(6, 21, 2, 25, 2).max((2, 4)))

    assert json.loads(cli("info", out, "--json")[1])["categorical"]
    assert json.loads(cli("info", image, "--json")[1])["labels"] == ["cells", "nuclei"]
    assert cli("verify", out)[0] == 0
    zarr.open_array(out / "0")[0, 0, 0, 0] = 5
    assert cli("verify", out)[0] == 1


@pytest.mark.parametrize("layout", [{}, {"chunks": 8, "shards": 16}])
@pytest.mark.parametrize("axes", ["tyx", "xty"])
def test_absent_axes_get_length_one_wherever_they_are(axes, layout, tmp_path, cli):
    image = ome_zarr(tmp_path / "a.zarr", CELLS.reshape(6, 2, 1, 41, 50), "tczyx", "0.5", 3)
    given = LABELS.transpose(["tyx".index(a) for a in axes])
    source = generate.store(tmp_path / "cellpose.zarr", given, fill_value=3)
    pl.open(source, axes=axes).save(out := image / "labels/a", **layout)
    for level in range(3):
        expected = LABELS[:, None, None, :: 2**level, :: 2**level]
        assert np.array_equal(load(out / str(level)), expected)
        assert grid(out, level) == grid(image, level)
    assert zarr.open_array(out / "0").fill_value == 0 and validated(image)
    assert cli("verify", out)[0] == 0


@pytest.mark.parametrize(
    ("steps", "shape", "scale", "shift"),
    [
        (lambda a: a[1, 2:, 8:30, 10:], (1, 4, 22, 40), [1, 2, 0.5, 0.5], [0, 14, 24, 35]),
        (lambda a: a[:, :, :21, :25], (2, 6, 21, 25), [1, 2, 0.5, 0.5], SHIFT),
        (lambda a: a[1, 4], (1, 1, 41, 50), [1, 2, 0.5, 0.5], [0, 18, 20, 30]),
        (lambda a: a[1, 4].bin(2), (1, 1, 21, 25), [1, 2, 1, 1], [0, 18, 20.25, 30.25]),
        (lambda a: a[1].project("max", "z"), (1, 1, 41, 50), [1, 12, 0.5, 0.5], [0, 15, 20, 30]),
        (lambda a: a[1].bin((3, 1, 5)), (1, 2, 41, 10), [1, 6, 0.5, 2.5], [0, 12, 20, 31]),
    ],
)
def test_a_part_or_another_grid_keeps_its_place(steps, shape, scale, shift, image):
    result = steps(pl.open(image)).threshold(LIMIT)
    assert result.save(out := image / "labels/a").dropped == ()
    assert np.array_equal(load(out / "0"), result.compute().reshape(shape))
    assert grid(out) == (scale, shift) and validated(image)
    assert len(ome_attributes(out)["multiscales"][0]["datasets"]) == 3


def test_a_smaller_level_gives_labels_of_its_size_whatever_spacing_is_given(image):
    pl.open(image / "s1", spacing="7um").threshold(0).save(out := image / "labels/a")
    assert grid(out) == grid(image, 1) and grid(out, 2)[0] == [1, 2, 4, 4]
    assert [load(out / n).shape[2:] for n in "012"] == [(21, 25), (11, 13), (6, 7)]


def test_a_tiff_is_placed_by_its_shape_or_else_by_its_own_geometry(image, tmp_path):
    tifffile.imwrite(tmp_path / "half.tif", LABELS[:, ::2, ::2], photometric="minisblack")
    pl.open(tmp_path / "half.tif").save(image / "labels/half")
    assert grid(image / "labels/half") == grid(image, 1)
    pl.open(LABELS, spacing=("2000nm", "500nm", "500nm")).save(image / "labels/whole")
    assert grid(image / "labels/whole") == grid(image)
    pl.open(image)[0, :, 10:, 20:].threshold(LIMIT).save(tmp_path / "part.ome.tif")
    pl.open(tmp_path / "part.ome.tif").save(image / "labels/part")
    assert np.allclose(grid(image / "labels/part"), [[1, 2, 0.5, 0.5], [0, 10, 25, 40]])


def test_a_transformation_of_the_whole_pyramid_is_repeated(image):
    stated, outer = json.loads((image / "zarr.json").read_text()), [1.0, 1.0, 4.0, 4.0]
    (entry,) = stated["attributes"]["ome"]["multiscales"]
    entry["coordinateTransformations"] = [{"type": "scale", "scale": outer}]
    (image / "zarr.json").write_text(json.dumps(stated))
    pl.open(image)[0, :, 10:].threshold(LIMIT).save(out := image / "labels/a")
    assert grid(out) == ([1, 2, 0.5, 0.5], [0, 10, 25, 30])
    (own,) = ome_attributes(out)["multiscales"]
    assert own["coordinateTransformations"] == entry["coordinateTransformations"]


def test_labels_that_are_made_from_others_keep_their_colours(tmp_path):
    image = ome_zarr(tmp_path / "a.zarr", CELLS, "czyx", levels=2, labels=CELLS % 3)
    pl.open(image / "labels/cells").majority(3).save(out := image / "labels/smooth")
    assert ome_attributes(out)["image-label"]["colors"][0]["rgba"] == [1, 2, 3, 4]


def mask(image):
    return pl.open(image).threshold(LIMIT)


@pytest.mark.parametrize(
    ("result", "options", "says"),
    [
        (lambda a: pl.open(a).channel(0), {}, "grey values.*threshold and label"),
        (lambda a: pl.open(a / "s1"), {}, "grey values"),
        (lambda a: pl.open(LABELS).gaussian(1), {}, "grey values"),
        (lambda a: pl.open(LABELS.astype("float32")), {}, "float32 values.*threshold"),
        (mask, {"dtype": "float32"}, "float32 values"),
        (lambda a: pl.open(LABELS[:, 1:]), {}, "none of the image's levels"),
        (lambda a: pl.open(LABELS[0]), {}, "does not say where it lies along z"),
        (lambda a: pl.open(LABELS, axes="tyx"), {}, "axes tyx, and the image c, z, y, x"),
        (lambda a: pl.open(np.stack([LABELS] * 3), axes="czyx"), {}, "1 channel or all 2"),
        (lambda a: pl.open(LABELS, spacing="9um"), {}, "reaches from 0 to 45"),
        (lambda a: mask(a)[..., ::-1], {}, "moved the pixels"),
        (mask, {"levels": 2}, "number of levels is 3"),
        (mask, {"ome_version": "0.4"}, "as OME-Zarr 0.5"),
    ],
)
def test_a_result_that_is_no_label_image_of_it_is_refused(result, options, says, image):
    before = snapshot(image)
    with pytest.raises(ValueError, match=says):
        result(image).save(image / "labels/a", **options)
    assert snapshot(image) == before


def test_the_image_must_be_one_that_can_hold_labels(tmp_path):
    labels = pl.open(LABELS)
    with pytest.raises(FileNotFoundError, match=r"a\.ome\.zarr does not exist"):
        labels.save(tmp_path / "a.ome.zarr/labels/a")
    with pytest.raises(ValueError, match="is not an OME-Zarr image"):
        labels.save(generate.store(tmp_path / "plain.zarr", LABELS) / "labels/a")
    with pytest.raises(ValueError, match="is not an OME-Zarr image"):
        ome_group(tmp_path / "group.zarr", "0.5")
        labels.plan(tmp_path / "group.zarr/labels/a")
    with pytest.raises(ValueError, match=r"only to OME-Zarr 0\.4 or 0\.5"):
        labels.save(ome_zarr(tmp_path / "old.zarr", LABELS, "zyx", "0.3") / "labels/a")
    with pytest.raises(ValueError, match="v2 has no shards"):
        labels.save(ome_zarr(tmp_path / "v2.zarr", LABELS, "zyx") / "labels/a", shards=64)
    assert not list(tmp_path.glob("*/labels"))


@pytest.mark.parametrize(
    ("sample", "within"),
    [
        ("idr-6001240/6001240_labels_v0.5.zarr", ""),
        ("bf2raw-nuclei/xy_8bit__nuclei_PLK1_control.ome.zarr", ""),
        ("fractal-plate/plate_ones.zarr", "B/03/0"),
    ],
)
def test_public_images(sample, within, samples, tmp_path, cli):
    store = shutil.copytree(samples / sample, tmp_path / "a.zarr", copy_function=shutil.copyfile)
    for path in [store, *store.rglob("*")]:
        path.chmod(0o755)
    steps = "channel:name=0", "threshold:value=0.5", "--cluster", "none"
    status, output, error = cli("run", store, store / "labels/nuclei", *steps)
    assert status == 0 and "drop" not in output.lower(), error
    image, pixels = store / within, pl.open(store / within).channel(0).compute()
    assert validated(image / "labels/nuclei", "ImageLabel")
    assert np.array_equal(load(image / "labels/nuclei/0").squeeze(), pixels.squeeze() > 0.5)
    assert grid(image / "labels/nuclei") == grid(image)
    assert cli("verify", store / "labels/nuclei")[0] == 0
