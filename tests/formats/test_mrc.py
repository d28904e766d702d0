"""MRC, against mrcfile."""

import struct
from pathlib import Path

import generate
import input_formats
import numpy as np
import pytest
from input_formats import assert_reads, info, transforms

import pipeline as pl

mrcfile = pytest.importorskip("mrcfile")
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

VOLUME = generate.image((12, 20, 30), "int16")


def written(path="in.mrc", pixels=VOLUME, imod=None, **fields):
    compression = "gzip" if path.endswith(".gz") else None
    with mrcfile.new(path, pixels, compression, overwrite=True) as file:
        file.voxel_size = 1.1, 2.2, 3.3
        file.set_extended_header(np.zeros(77, "V1"))
        for name, value in fields.items():
            file.header[name] = value
    if imod is not None:
        with Path(path).open("r+b") as file:
            file.seek(152)
            file.write(struct.pack("<2i", 1146047817, imod))
    return path


@pytest.mark.parametrize("path", ["in.mrc", "in.map.gz", "no suffix"])
@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", "<u2", "<f2", "<f4", ">f4"])
def test_pixels_are_those_of_mrcfile(path, dtype):
    shapes = {"yx": (240, 30), "zyx": VOLUME.shape, "tzyx": (3, 4, 20, 30)}
    for axes, shape in shapes.items():
        written(path, (VOLUME // 256).reshape(shape).astype(dtype))
        assert_reads(path, mrcfile.read(path))
        assert pl.open(path).axes == axes


def test_a_header_with_no_signature_or_stamp():
    assert_reads(written("in.rec", VOLUME.astype(">i2"), map=b"", machst=0), VOLUME)


def test_the_images_of_a_stack_are_not_filtered_together(cli):
    for path, group, axes in [("a.mrc", 0, "tyx"), ("a.mrcs", 1, "tyx"), ("a.rec", 0, "zyx")]:
        facts = info(cli, written(path, ispg=group))
        assert (facts["axes"], facts["spacing"][1:]) == (axes, [2.2, 1.1])
        assert bool(facts["notes"]) == (axes == "tyx")


def test_bytes_are_unsigned_if_the_header_shows_it():
    signed = (VOLUME // 256).astype("int8")
    assert_reads(written(pixels=signed, imod=1), signed)
    assert_reads(written(pixels=signed, imod=0), signed.view("uint8"))
    assert_reads(written(pixels=signed, dmin=0, dmax=255), signed.view("uint8"))


@pytest.mark.parametrize(
    ("fields", "translation"),
    [
        ({"origin": (11, -22, 33), "nxstart": 5}, [33, -22, 11]),
        ({"origin": (11, -22, 33), "imod": 1}, [-33, 22, -11]),
        ({"nxstart": 10, "nzstart": -10}, [-33, 0, 11]),
        ({"nxstart": 10, "cellb": (90, 100, 90)}, None),
    ],
)
def test_voxel_size_and_origin(fields, translation):
    pl.open(written(**fields)).save("out.ome.zarr", device="cpu")
    expected = translation and pytest.approx(translation)
    assert transforms("out.ome.zarr") == ([3.3, 2.2, 1.1], expected)


def test_the_axes_may_be_stored_in_another_order(cli):
    facts = info(cli, written(mapc=3, mapr=1, maps=2, nxstart=10))
    assert (facts["axes"], facts["spacing"]) == ("yxz", [2.2, 1.1, 3.3])
    assert facts["units"] == ["angstrom"] * 3
    pl.open("in.mrc").save("out.ome.zarr", device="cpu")
    assert transforms("out.ome.zarr") == ([3.3, 2.2, 1.1], [33, 0, 0])
    assert_reads("out.ome.zarr", VOLUME.transpose(2, 0, 1))


def test_complex_values_are_refused():
    with pytest.raises(TypeError, match="complex64"):
        pl.open(written(pixels=VOLUME.astype("complex64")))


@pytest.mark.parametrize("path", ["in.mrc", "in.mrc.gz"])
def test_a_file_that_is_cut_short(path):
    input_formats.assert_cut_short_is_refused(written(path))


def test_a_missing_library(monkeypatch):
    input_formats.assert_names_its_extra(monkeypatch, written(), "mrcfile", "mrc")


@pytest.mark.slow
def test_jobs(cli):
    input_formats.assert_jobs_work(cli, written(), VOLUME)
