"""Imaris files."""

import generate
import input_formats
import numpy as np
import pytest
import zarr
from input_formats import assert_reads, info, transforms

import pipeline as pl

h5py = pytest.importorskip("h5py")
pytest.importorskip("hdf5plugin")
imaris_files = pytest.importorskip("imaris_files")

IMAGE = generate.image((3, 2, 6, 20, 30), "uint16")


@pytest.fixture(autouse=True)
def file(in_an_empty_folder):
    with h5py.File(imaris_files.written("in.ims", IMAGE), "r+") as file:
        for number, (name, colour) in enumerate([("Kern µ", "0 0.2 1"), ("", "1.000 0 0")]):
            channel = file.create_group(f"DataSetInfo/Channel {number}")
            imaris_files.state(channel, Name=name or "(name not specified)", Color=colour)
        times = {f"TimePoint{n + 1}": f"2020-02-03 10:0{n}:0{n}.{n}00" for n in range(3)}
        imaris_files.state(file.create_group("DataSetInfo/TimeInfo"), **times)


def test_the_volumes_make_one_image_without_padding(cli):
    assert_reads("in.ims", IMAGE)
    facts = info(cli, "in.ims")
    assert (facts["format"], facts["axes"], facts["codec"]) == ("Imaris", "tczyx", "gzip")
    assert facts["levels"] == [[3, 2, 6, 20, 30], [3, 2, 6, 10, 15]]


def test_a_conversion_keeps_the_calibration():
    report = pl.open("in.ims").save("out.ome.zarr", device="cpu")
    assert report.dropped == ("Imaris's settings",)
    assert transforms("out.ome.zarr") == ([61.1, 1, 2, 0.5, 0.25], [0, 0, 11, -19.75, 0.125])
    output = zarr.open_group("out.ome.zarr")
    shown = [(each["label"], each["color"]) for each in output.attrs["ome"]["omero"]["channels"]]
    assert shown == [("Kern µ", "0033FF"), ("Channel 1", "FF0000")]
    np.testing.assert_array_equal(output["0"], IMAGE)


def test_a_level_and_a_plain_dataset(cli):
    assert_reads("in.ims/1", IMAGE[..., ::2, ::2])
    assert info(cli, "in.ims/1")["spacing"] == [None, None, 2, 1, 0.5]
    with pytest.raises(ValueError, match=r"no level 2\. It holds 0, 1"):
        pl.open("in.ims/2")
    path = "in.ims/DataSet/ResolutionLevel 0/TimePoint 1/Channel 0/Data"
    assert pl.open(path).shape == (8, 24, 32)


def test_uneven_times_give_no_interval(cli):
    with h5py.File("in.ims", "r+") as file:
        imaris_files.state(file["DataSetInfo/TimeInfo"], TimePoint3="2020-02-03 11:00:00.000")
    assert info(cli, "in.ims")["interval"] is None


def test_a_missing_volume_is_an_error_and_a_link_is_guarded():
    path = "DataSet/ResolutionLevel 0/TimePoint 2/Channel 1"
    with h5py.File("in.ims", "r+") as file:
        del file[path]
    with pytest.raises(FileNotFoundError, match=f"{path}/Data does not exist"):
        pl.open("in.ims")
    with h5py.File("in.ims", "r+") as file:
        file[path] = h5py.ExternalLink("../other.ims", path)
    with pytest.raises(ValueError, match="--allow-external"):
        pl.open("in.ims")


def test_a_file_that_is_cut_short():
    input_formats.assert_cut_short_is_refused("in.ims")


def test_a_missing_library(monkeypatch):
    input_formats.assert_names_its_extra(monkeypatch, "in.ims", "hdf5plugin", "hdf5")


@pytest.mark.slow
def test_jobs(cli):
    input_formats.assert_jobs_work(cli, "in.ims/1", IMAGE[..., ::2, ::2])
