"""PNG, JPEG, .npy, stacks of planes, zip files, xarray stores and groups."""

import json
import shutil
import zipfile
from pathlib import Path

import generate
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from generate import load, stopped, store
from images import xarray_dataset
from reference import assert_right, assert_same_bits

import pipeline as pl

BLUR = [{"gaussian": {"sigma": 1}}]
VOLUME = generate.image((12, 20, 30), "uint16")


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_in_and_out_with_all_its_bits(cli, dtype, channels):
    imagecodecs = pytest.importorskip("imagecodecs")
    image = generate.image((20, 30, channels), dtype).squeeze()
    Path("in.png").write_bytes(imagecodecs.png_encode(image))
    assert pl.open("in.png").gaussian(1).save("out.png").dropped == ()
    chosen = {"channels": list(range(channels - 1))} if channels % 2 == 0 else {}
    result = imagecodecs.png_decode(Path("out.png").read_bytes())
    valid = np.broadcast_to(image[..., -1:] > 0, image.shape) if chosen else None
    assert_right(result, image, [{"gaussian": {"sigma": 1} | chosen}], "yxc"[: image.ndim], valid)
    assert cli("verify", "out.png")[0] == 0
    PIL.Image.open("out.png").verify()


def test_a_palette_and_text_in_a_png(tmp_path):
    pytest.importorskip("imagecodecs")
    picture = PIL.Image.fromarray(generate.image((20, 30, 3), "uint8")).quantize(9)
    (text := PIL.PngImagePlugin.PngInfo()).add_text("Author", "Åsa")
    picture.save(tmp_path / "in.png", pnginfo=text)
    with pytest.raises(ValueError, match="palette"):
        pl.open(tmp_path / "in.png").uniform(3)
    pl.open(tmp_path / "in.png").save(tmp_path / "out.png")
    again = PIL.Image.open(tmp_path / "out.png")
    assert (again.mode, again.info["Author"]) == ("P", "Åsa")
    assert_same_bits(np.asarray(again.convert("RGB")), np.asarray(picture.convert("RGB")))


def test_a_jpeg_and_a_png_of_single_bits(tmp_path):
    PIL.Image.fromarray(generate.image((20, 30, 3), "uint8")).save(tmp_path / "a.jpg")
    PIL.Image.fromarray(VOLUME[0] > 9999).save(tmp_path / "b.png")
    image = pl.open(tmp_path / "a.jpg")
    assert_right(
        image.gaussian(1).compute(tile=9),
        np.asarray(PIL.Image.open(tmp_path / "a.jpg")),
        BLUR,
        "yxc",
    )
    assert_same_bits(pl.open(tmp_path / "b.png").compute(), (VOLUME[0] > 9999).astype("uint8"))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (VOLUME, "one plane"),
        (VOLUME[0].astype("float32"), "--dtype uint8"),
        (np.broadcast_to(np.uint8(0), (20000, 20000)), "made in memory"),
    ],
)
def test_what_a_png_cannot_hold_is_refused(image, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        pl.open(image).save(tmp_path / "out.png")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stored", [VOLUME, np.asfortranarray(VOLUME), VOLUME.astype(">f4")])
def test_npy(stored, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.formats.raw._SMALL_BYTES", 0)
    np.save(path := tmp_path / "in.npy", stored)
    assert_right(pl.open(path).gaussian(1).compute(tile=(5, 20, 4)), VOLUME, BLUR, "zyx")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        pl.open(path)


def test_an_npy_of_objects_is_not_unpickled(tmp_path):
    np.save(tmp_path / "in.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(TypeError, match="object is not supported"):
        pl.open(tmp_path / "in.npy")


@pytest.fixture
def planes(tmp_path):
    (folder := tmp_path / "planes").mkdir()
    for z, plane in enumerate(VOLUME):
        tifffile.imwrite(folder / f"Z{z}.tif", plane, compression="zlib")
    (folder / "notes.txt").write_text("no plane")
    (folder / "._Z0.tif").write_text("a Mac's")
    return folder


@pytest.mark.parametrize("name", ["planes", "planes/Z*.tif"])
def test_planes_are_stacked_in_natural_order(cli, planes, name):
    stopped(pl.open(name).gaussian(1), "out.zarr", 0.5, chunks=(2, 20, 30), tile=(4, 20, 30))
    words = "gaussian:sigma=1 --chunks=2,20,30 --resume --cluster=none".split()
    text = cli("run", name, "out.zarr", *words)[1]
    assert "12 files, Z0.tif to Z11.tif" in text and "resumed at" in text
    assert_right(load("out.zarr"), VOLUME, BLUR, "zyx")
    assert cli("verify", "out.zarr")[0] == 0
    assert "the input" in cli("run", name, "planes/Z3.tif", "--overwrite")[2]


def test_a_plane_that_differs_or_is_lost_is_named(planes):
    image = pl.open(planes)
    tifffile.imwrite(planes / "Z7.tif", VOLUME[7].astype("uint8"))
    with pytest.raises(ValueError, match=r"Z7\.tif is 20x30 uint8, but Z0\.tif is 20x30 uint16"):
        pl.open(planes)
    (planes / "Z7.tif").unlink()
    with pytest.raises(OSError, match=r"Z7\.tif"):
        image.compute()


@pytest.mark.parametrize("layout", [{}, {"shards": (6, 20, 30)}, {"zarr_format": 2, "order": "F"}])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("prefix", ["", "in.zarr/"])
def test_zipped_arrays(cli, layout, method, prefix):
    folder = store(Path("in.zarr"), VOLUME, **layout)
    with zipfile.ZipFile("in.zip", "w", method) as archive:
        for path in folder.rglob("*"):
            archive.write(path, f"{prefix}{path.relative_to(folder)}")
    shutil.rmtree(folder)
    pl.open("in.zip").gaussian(1).save("out.zarr", tile=6)
    assert_right(load("out.zarr"), VOLUME, BLUR, "zyx")
    assert cli("verify", "out.zarr")[0] == 0


def test_a_group_lists_its_arrays(cli):
    group = zarr.create_group("in.zarr")
    group.create_array("raw", data=VOLUME)
    assert pl.open("in.zarr").shape == pl.open(group).shape == VOLUME.shape
    group.create_array("more/mask", data=VOLUME[0])
    shutil.make_archive("in", "zip", "in.zarr")
    for name in ("in.zarr", "in.zip"):
        status, _, error = cli("run", name, "out.zarr")
        assert status == 2 and f"It holds raw, more/mask. Name one, as in {name}/raw" in error
        assert json.loads(cli("info", name, "--json")[1])["members"] == ["raw", "more/mask"]
        assert_same_bits(pl.open(f"{name}/more/mask").compute(), VOLUME[0])


@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")
@pytest.mark.parametrize("version", [2, 3])
def test_an_xarray_store_stays_one(cli, version):
    xr = pytest.importorskip("xarray")
    given = xarray_dataset()
    given.assign(wind=given.heat).to_zarr("in.zarr", zarr_format=version)
    words = ["run", "in.zarr", "out.zarr", "gaussian:sigma=30m,channels=nir", "--cluster=none"]
    assert "It holds heat, wind. Name one, as in --variable heat" in cli(*words)[2]
    words += ["--variable", "heat"]
    assert "Dropped: the other variables (wind)" in cli(*words)[1]
    result = xr.open_zarr("out.zarr", consolidated=True)
    assert result.attrs.pop("halo_pipeline")
    xr.testing.assert_identical(result.copy(data={"heat": given.heat.values}), given)
    steps, heat = [{"gaussian": {"sigma": [1, 2], "channels": [1]}}], given.heat.values
    assert_right(result.heat.values, heat, steps, "cyx", heat == heat, np.nan)
    assert cli("verify", "out.zarr")[0] == cli(*words, "--overwrite")[0] == 0
    assert "Skipped" in cli(*words, "--resume")[1]
    assert "--variable heat" in str(pl.open("in.zarr/heat").save("plain.zarr"))


def test_a_data_array_comes_back_with_its_calibration_used():
    xr = pytest.importorskip("xarray")
    given = xarray_dataset().heat.fillna(0)
    result = pl.apply(given, "gaussian:sigma=30m,channels=red")
    xr.testing.assert_identical(result.copy(data=given.values), given)
    assert_right(
        result.values, given.values, [{"gaussian": {"sigma": [1, 2], "channels": [0]}}], "cyx"
    )


def test_a_batch_of_files(cli, planes):
    job = "version: 1\ninput: planes/Z1*.tif\noutput: planes/{name}-blur.tif\ncluster: none\n"
    Path("job.yaml").write_text(job + "nodata: 0\nsteps: [gaussian:sigma=1]")
    assert "3 images: 3 done" in cli("batch", "job.yaml")[1]
    assert "3 images: 3 skipped" in cli("batch", "job.yaml")[1]
    assert_right(tifffile.imread("planes/Z10-blur.tif"), VOLUME[10], BLUR, "yx", VOLUME[10] != 0, 0)
