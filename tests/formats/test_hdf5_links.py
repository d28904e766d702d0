"""HDF5 files that refer to others: by links, virtual datasets and external storage."""

import os
from pathlib import Path

import generate
import input_formats
import numpy as np
import pytest
from input_formats import assert_reads
from web_server import serving

import pipeline as pl
from pipeline.formats import open_source
from pipeline.formats.hdf5 import hdf5_files
from pipeline.storage import Disk

h5py = pytest.importorskip("h5py")
pytest.importorskip("hdf5plugin")

VOLUME = generate.image((12, 20, 30), "uint16")
KINDS = "link", "linked group", "soft link", "virtual", "raw"


@pytest.fixture(autouse=True)
def folders(in_an_empty_folder):
    """The input is in data/. The same values are stored below that and outside it."""
    for folder in map(Path, ("data/below", "secret")):
        folder.mkdir(parents=True)
        with h5py.File(folder / "values", "w") as file:
            file["g/v"] = VOLUME


def referring(kind, name, path="data/in.h5"):
    """Write a file whose dataset g/v has the values of the file `name`."""
    with h5py.File("secret/values") as file:
        offset = file["g/v"].id.get_offset()
    with h5py.File(path, "w") as file:
        if kind == "link":
            file["g/v"] = h5py.ExternalLink(name, "/g/v")
        elif kind == "linked group":
            file["g"] = h5py.ExternalLink(name, "/g")
        elif kind == "soft link":
            file["g/far"], file["g/v"] = h5py.ExternalLink(name, "/"), h5py.SoftLink("far/g/v")
        elif kind == "virtual":
            layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
            layout[...] = h5py.VirtualSource(name.replace("%", "%%"), "g/v", VOLUME.shape)
            file.create_virtual_dataset("g/v", layout)
        else:
            parts = [(name, offset, 1001), (name, offset + 1001, h5py.h5f.UNLIMITED)]
            file.create_dataset("g/v", VOLUME.shape, VOLUME.dtype, external=parts)
    return f"{path}/g/v"


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_in_the_folder_is_read_and_counts_as_input(kind):
    values = Path("data/below/values").resolve()
    for name in ("below/values", str(values)):
        assert_reads(path := referring(kind, name), VOLUME)
    reader = open_source(path).reader
    assert reader.places() == [Disk("data/in.h5"), Disk(values)]
    os.utime(values, (0, 0))
    with pytest.raises(pl.PipelineError, match="values has changed"):
        reader.check()


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_outside_is_read_only_if_allowed(kind):
    Path("data/door").symlink_to("../secret")
    Path("data/alias").symlink_to("../secret/values")
    referring("link", "../../secret/values", "data/below/hop")
    names = ["../secret/values", str(Path("secret/values").resolve()), "door/values", "alias"]
    names += [
        str(Path("data/gone/alias").resolve()),
        "C:/gone/alias",
    ]  # looked for beside the input
    for name in names + ["below/hop"] * (kind != "raw"):
        with pytest.raises(ValueError, match=r"outside the input's folder.*--allow-external"):
            pl.open(path := referring(kind, name))
        assert_reads(path, VOLUME, allow_external=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_file_is_an_error_and_is_not_searched_for(kind, monkeypatch):
    path = Path(referring(kind, "values")).resolve()
    for prefix in ("EXT", "VDS", "EXTFILE"):
        monkeypatch.setenv(f"HDF5_{prefix}_PREFIX", str(Path("secret").resolve()))
    monkeypatch.chdir("secret")
    with pytest.raises(FileNotFoundError, match="refers to values, which does not exist"):
        pl.open(path)


@pytest.mark.parametrize("kind", ["link", "virtual", "raw"])
def test_references_to_a_server_and_on_one(kind):
    with serving(Path.cwd()) as server:
        path = referring(kind, f"{server.url}/secret/values")
        with pytest.raises(ValueError, match="--allow-external"):
            pl.open(path)
        assert not server.seen
        for name in (
            "../secret/values",
            "%2e%2e/secret/values",
            str(Path("secret/values").resolve()),
        ):
            with pytest.raises(ValueError, match="--allow-external"):
                pl.open(f"{server.url}/{referring(kind, name)}")
        assert not any("secret" in each for each in server.seen)
        assert_reads(f"{server.url}/{referring(kind, 'below/values')}", VOLUME)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_another_library_will_walk_has_no_references(kind):
    referring(kind, "below/values")
    file = Disk("data/in.h5")
    with hdf5_files.opened(file) as root, pytest.raises(ValueError, match="from another file"):
        hdf5_files.refuse_references(root, file)


def test_an_h5py_dataset_is_guarded_too():
    referring("virtual", "../secret/values")
    with h5py.File("data/in.h5") as file:
        with pytest.raises(ValueError, match="--allow-external"):
            pl.open(file["g/v"])
        assert_reads(file["g/v"], VOLUME, allow_external=True)
    with h5py.File("data/in.h5", "w") as file:  # The user has followed this link already.
        file["other name"] = h5py.ExternalLink("../secret/values", "/g/v")
        assert_reads(file["other name"], VOLUME)


def test_circles_are_refused():
    with h5py.File("data/in.h5", "w") as file:
        file["a"], file["b"] = h5py.SoftLink("/b"), h5py.ExternalLink("in.h5", "/a")
    with pytest.raises(ValueError, match="circle"):
        pl.open("data/in.h5/a")
    with pytest.raises(ValueError, match="made of itself"):
        pl.open(referring("virtual", "."))


def virtual(shape, *mappings, dtype="uint16"):
    layout = h5py.VirtualLayout(shape, dtype)
    for target, source in mappings:
        layout[target] = source
    with h5py.File("data/in.h5", "w") as file:
        file.create_dataset("own", data=VOLUME[0], chunks=(7, 7), compression="gzip")
        file.create_virtual_dataset("v", layout, fillvalue=9)
    return "data/in.h5/v"


def test_a_virtual_dataset_reads_as_in_h5py():
    volume = h5py.VirtualSource("below/values", "g/v", VOLUME.shape)
    plane = h5py.VirtualSource(".", "own", VOLUME.shape[1:])
    path = virtual(
        (30, 22, 32),
        (np.s_[:24:2, :20, :30], volume),
        (np.s_[1:9:2, 2:12, 1:31], volume[::3, ::2]),
        (np.s_[25, 2:, 2:], plane),
        (np.s_[26:, 1, :20], volume[4:8, :, 5]),
        (np.s_[27, h5py.MultiBlockSlice(2, 5, 4, 3), :30], volume[:, 3]),
        dtype="float32",
    )
    with h5py.File("data/in.h5") as file:
        assert_reads(path, expected := file["v"][...])
    assert (expected[:24:2, :20, :30] == VOLUME).all() and expected[-1, -1, -1] == 9
    np.testing.assert_array_equal(pl.open(path).compute(device="cpu", tile=8), expected)


def test_a_virtual_dataset_whose_sources_do_not_fit_is_refused():
    for name, shape, dtype, message in [
        ("g/gone", VOLUME.shape, "uint16", "g/gone does not exist"),
        ("g/v", (13, 20, 30), "uint16", "does not fit"),
        ("g/v", VOLUME.shape, "uint8", "is uint8, but"),
    ]:
        source = h5py.VirtualSource("below/values", name, shape)
        with pytest.raises(pl.PipelineError, match=message):
            pl.open(virtual(shape, (..., source), dtype=dtype))


def test_external_storage_that_is_cut_short():
    with h5py.File("data/in.h5", "w") as file:
        file.create_dataset("v", VOLUME.shape, "u2", external=[("v.raw", 0, VOLUME.nbytes)])
    VOLUME.tofile("data/v.raw")
    input_formats.assert_cut_short_is_refused("data/v.raw", "data/in.h5")
