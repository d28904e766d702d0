"""HDF5 datasets: their storage, their metadata, and choosing one."""

import io
import json
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import generate
import input_formats
import numpy as np
import pytest
import zarr
from input_formats import assert_reads, info, transforms
from peaks import peak_of
from web_server import serving

import pipeline as pl
from pipeline.formats import open_source

h5py, hdf5plugin = pytest.importorskip("h5py"), pytest.importorskip("hdf5plugin")
hdf5plugin.register(force=True)  # netCDF4, which other tests import, has filters that fail here
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

VOLUME = (generate.image((12, 20, 30), "uint16") % 50).astype("uint16")
CHUNKS = {"chunks": (5, 8, 16)}
DIRECT = {
    "contiguous": {},
    "plain": CHUNKS,
    "gzip": CHUNKS | {"compression": "gzip"},
    "checked": CHUNKS | {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": CHUNKS | {"compression": "lzf", "shuffle": True},
    "lz4": CHUNKS | dict(hdf5plugin.LZ4()),
    "blosc": CHUNKS | dict(hdf5plugin.Blosc()),
    "zstd": CHUNKS | dict(hdf5plugin.Zstd()),
    "bitshuffle-lz4": CHUNKS | dict(hdf5plugin.Bitshuffle()),
    "many blocks": CHUNKS | dict(hdf5plugin.Bitshuffle(nelems=48)),
    "tiny": {"chunks": (1, 2, 3), "compression": "gzip"},
    "growing": CHUNKS | {"maxshape": (None, 20, 30)},
    "growing twice": CHUNKS | {"maxshape": (12, None, None)},
    "roomy": CHUNKS | {"maxshape": (40, 40, 40)},
}
OTHERS = {
    "shuffle": CHUNKS | {"shuffle": True},
    "bitshuffle": CHUNKS | dict(hdf5plugin.Bitshuffle(cname="zstd")),
    "bitshuffle with a rest": {"chunks": (3, 5, 7), **hdf5plugin.Bitshuffle()},
    "scaleoffset": CHUNKS | {"scaleoffset": 0},
    "growing last": CHUNKS | {"maxshape": (12, 20, None)},
}


def written(pixels=VOLUME, attributes=None, **options):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("raw", data=pixels, **options).attrs.update(attributes or {})
    return "in.h5"


@pytest.mark.parametrize("file_options", [{}, {"libver": "latest", "userblock_size": 8192}])
@pytest.mark.parametrize("name", [*DIRECT, *OTHERS])
def test_every_storage_reads_as_in_h5py(name, file_options, monkeypatch):
    with h5py.File("in.h5", "w", **file_options) as file:
        for dtype in ("u1", "<u2", ">i2", "<f4", ">f8"):
            file.create_dataset(dtype, data=VOLUME.astype(dtype), **(DIRECT | OTHERS)[name])
        expected = {dtype: dataset[...] for dtype, dataset in file.items()}
    if name in DIRECT:  # h5py's lock would let only one thread read
        monkeypatch.delattr(h5py.Dataset, "__getitem__")
    for dtype, pixels in expected.items():
        assert_reads(f"in.h5/{dtype}", pixels)


@pytest.mark.parametrize("name", ["contiguous", "plain", "checked", "bitshuffle"])
def test_what_was_never_written_is_the_fill_value(name):
    with h5py.File("in.h5", "w") as file:
        for path in ("none", "some"):
            file.create_dataset(path, VOLUME.shape, ">u2", fillvalue=7, **(DIRECT | OTHERS)[name])
        file["some"][6:9, 3:12, 20:] = 300
        for path in file:
            file.flush()
            assert_reads(f"in.h5/{path}", file[path][...])


def test_a_bitshuffled_block_may_keep_its_size():
    """Each row has more noise than the last, so in some LZ4 neither gains nor loses."""
    pixels = generate.image((256, 256), "uint8") * np.tri(256, dtype="uint8")
    with h5py.File(written(pixels, chunks=(1, 256), **hdf5plugin.Bitshuffle())) as file:
        sizes = [file["raw"].id.get_chunk_info(number).size for number in range(256)]
    assert 12 + 4 + 256 in sizes
    assert_reads("in.h5", pixels)


def test_a_chunk_may_skip_a_filter():
    with h5py.File(written(compression="gzip", shuffle=True, **CHUNKS), "r+") as file:
        chunk = generate.image(CHUNKS["chunks"], "uint16")
        file["raw"].id.write_direct_chunk((0, 0, 0), chunk.tobytes(), 0b11)
        file["raw"].id.write_direct_chunk((5, 8, 0), zlib.compress(chunk.tobytes()), 0b01)
    expected = VOLUME.copy()
    expected[:5, :8, :16] = expected[5:10, 8:16, :16] = chunk
    assert_reads("in.h5", expected)


def test_compact_storage_and_padded_integers():
    compact, padded = h5py.h5p.create(h5py.h5p.DATASET_CREATE), h5py.h5t.STD_I16LE.copy()
    compact.set_layout(h5py.h5d.COMPACT)
    padded.set_precision(12)
    padded.set_offset(2)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("compact", data=VOLUME, dcpl=compact)
        h5py.h5d.create(file.id, b"padded", padded, h5py.h5s.create_simple(VOLUME.shape))
        file["padded"][...] = signed = VOLUME.astype("i2") - 20
    assert_reads("in.h5/compact", VOLUME)
    assert_reads("in.h5/padded", signed)


def test_booleans_and_enumerations_are_integers(cli):
    assert_reads(written(VOLUME > 9, **CHUNKS), (VOLUME > 9).astype("uint8"))
    kinds = h5py.enum_dtype({"sea": 0, "land": 1}, "i2")
    assert_reads(written(VOLUME % 2, dtype=kinds), (VOLUME % 2).astype("i2"))
    assert info(cli, "in.h5")["categorical"]


@pytest.mark.parametrize("shape", [(3, 700, 600), (40, 100, 200), (2, 400_000), (900_000,)])
def test_contiguous_pixels_are_read_in_several_pieces(shape):
    pixels = generate.image(shape, "uint16")
    assert_reads(written(pixels), pixels)


def test_a_huge_uncompressed_chunk_is_read_in_part():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("raw", (40, 1000, 1100), "u2", chunks=(32, 1000, 1000))
        file["raw"][20:32, 5:25, 980:1010] = VOLUME
    reader, out = open_source("in.h5").reader, np.empty_like(VOLUME)
    peak, _ = peak_of(lambda: reader.read((range(20, 32), range(5, 25), range(980, 1010)), out))
    assert peak < 10e6 and (out == VOLUME).all()


@pytest.mark.parametrize("name", ["checked", "gzip", "lzf", "lz4", "blosc", "zstd", "many blocks"])
def test_a_damaged_chunk_is_an_error(name):
    with h5py.File(written(**DIRECT[name]), "r+") as file:
        mask, data = file["raw"].id.read_direct_chunk((5, 8, 0))
        file["raw"].id.write_direct_chunk((5, 8, 0), data[: len(data) // 2], mask)
    with pytest.raises(pl.PipelineError, match=r"Cannot read in.h5.*a chunk in"):
        pl.open("in.h5").compute(device="cpu")


def test_a_chunk_cannot_expand_beyond_its_size():
    with h5py.File(written(**DIRECT["gzip"]), "r+") as file:
        file["raw"].id.write_direct_chunk((0, 0, 0), zlib.compress(bytes(2**25)))
    with pytest.raises(pl.PipelineError, match="more than a chunk"):
        pl.open("in.h5").compute(device="cpu")


def test_an_unknown_filter_is_refused_on_opening():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("raw", (9, 9), "u1", compression=300, allow_unknown_filter=True)
    with pytest.raises(ValueError, match="needs HDF5 filter 300"):
        pl.open("in.h5")


@pytest.mark.parametrize("name", ["contiguous", "gzip"])
def test_a_file_that_is_cut_short(name):
    input_formats.assert_cut_short_is_refused(written(**DIRECT[name]))


def test_a_missing_library(monkeypatch):
    input_formats.assert_names_its_extra(monkeypatch, written(), "h5py", "hdf5")


def test_the_only_image_needs_no_path_and_several_are_listed(cli):
    with h5py.File("in.h5", "w") as file:
        file["scan/raw"], file["times"], file["title"] = VOLUME, np.arange(12), "cells"
    assert_reads("in.h5", VOLUME)
    assert_reads("in.h5/times", np.arange(12))
    with h5py.File("in.h5", "r+") as file:
        file["labels"] = VOLUME
    with pytest.raises(ValueError, match=r"holds labels, scan/raw\. Name one, as in in.h5/labels"):
        pl.open("in.h5")
    assert_reads("in.h5/scan", VOLUME)
    for path in ("in.h5/nothing", "in.h5/labels/more"):
        with pytest.raises(FileNotFoundError, match=f"{path} does not exist"):
            pl.open(path)
    with pytest.raises(TypeError, match="dtype"):
        pl.open("in.h5/title")


def test_an_h5py_dataset(monkeypatch):
    with h5py.File("in.h5", "w", libver="latest") as file:
        dataset = file.create_dataset("a/b", data=VOLUME, **DIRECT["gzip"])
        np.testing.assert_array_equal(pl.open(dataset).compute(device="cpu"), VOLUME)
        assert open_source(dataset).reader.folder.path == Path("in.h5/a/b").absolute()
        Path("other").mkdir()
        monkeypatch.chdir("other")
        written()
        with pytest.raises(ValueError, match="no longer at"):
            pl.open(dataset)
    with pytest.raises(ValueError, match="closed"):
        pl.open(dataset)
    with h5py.File(io.BytesIO(), "w") as file, pytest.raises(ValueError, match="no path"):
        pl.open(file.create_dataset("raw", data=VOLUME))


def test_another_program_may_hold_the_lock_and_we_leave_none():
    script = "import h5py; file = h5py.File('in.h5', 'r+'); print(flush=True); input()"
    image = pl.open(written(**DIRECT["gzip"]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as other:
        assert other.stdout.readline()
        assert_reads("in.h5", VOLUME)
        other.communicate(b"\n")
    assert image.shape == VOLUME.shape


@pytest.mark.parametrize("name", ["contiguous", "checked", "bitshuffle"])
def test_in_a_zip_and_on_a_web_server(name):
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write(written(**(DIRECT | OTHERS)[name]))
    assert_reads("all.zip/in.h5", VOLUME)
    assert_reads("all.zip/in.h5/raw", VOLUME)
    with serving(Path.cwd()) as server:
        assert_reads(f"{server.url}/in.h5/raw", VOLUME)


def test_in_a_bucket(s3, bucket):
    s3.put(written(**DIRECT["checked"]), f"{bucket}/in.h5")
    assert_reads(f"{bucket}/in.h5/raw", VOLUME)


def test_dimension_scales_calibrate_the_image(cli):
    with h5py.File(written(np.stack([VOLUME] * 3)), "r+") as file:
        lines = {
            "time": (0, 2, "min"),
            "z": (6, 2, "um"),
            "y": (-1, 0.1, "um"),
            "x": (0, 100, "nm"),
        }
        for axis, (name, (start, step, unit)) in enumerate(lines.items()):
            file[name] = (start + step * np.arange(file["raw"].shape[axis])).astype("f4")
            file[name].attrs["units"] = unit
            file[name].make_scale(name)
            file["raw"].dims[axis].attach_scale(file[name])
    facts = info(cli, "in.h5")
    assert (facts["axes"], facts["spacing"], facts["interval"]) == (
        "tzyx",
        [None, 2, 0.1, 100],
        120,
    )
    assert pl.open("in.h5").save("out.ome.zarr", device="cpu").dropped == ()
    assert transforms("out.ome.zarr") == ([120, 2, 0.1, 100], pytest.approx([0, 6, -1, 0]))
    with h5py.File("in.h5", "r+") as file:
        file["z"][3] = 12.5
    facts = info(cli, "in.h5")
    assert (facts["spacing"][1], facts["metadata"]) == (None, ["the coordinates z"])


def test_labels_axistags_and_element_size(cli):
    sizes = {"element_size_um": np.float32([2, 0.3, 0.1])}
    assert info(cli, written(attributes=sizes))["spacing"] == [2, 0.3, 0.1]
    tags = json.dumps({"axes": [{"key": key} for key in "xyc"]})
    facts = info(cli, written(attributes=sizes | {"axistags": tags}))
    assert (facts["axes"], facts["spacing"]) == ("xyc", [0.1, 0.3, None])
    with h5py.File(written(), "r+") as file:
        for axis, label in zip(file["raw"].dims, ("channel", "y", "x"), strict=True):
            axis.label = label
    assert info(cli, "in.h5")["axes"] == "cyx"


def test_a_volume_of_bigdataviewer(cli):
    pixels = generate.image(VOLUME.shape, "uint16")
    with h5py.File("in.h5", "w") as file:
        file["s01/resolutions"] = [[1.0, 1, 1], [2, 2, 1]]
        file["t00000/s01/1/cells"] = pixels.view("int16")
    setup = "<id>1</id><voxelSize><unit>micron</unit><size>0.25 0.5 3</size></voxelSize>"
    Path("in.xml").write_text(f"<SpimData><ViewSetup>{setup}</ViewSetup></SpimData>")
    assert info(cli, "in.h5/t00000/s01/1/cells")["spacing"] == [3, 1, 0.5]
    assert_reads("in.h5/t00000/s01/1/cells", pixels)


def test_attributes_mean_what_they_do_in_zarr():
    stated = {"_FillValue": np.uint16([7]), "scale_factor": 0.5, "by": np.bytes_("me"), "z": 1j}
    report = pl.open(written(attributes=stated)).median(3).save("out.zarr", device="cpu")
    assert report.dropped == ("the attributes z",)
    output = zarr.open_array("out.zarr")
    assert [output.attrs[key] for key in ("_FillValue", "scale_factor", "by")] == [7, 0.5, "me"]
    np.testing.assert_array_equal(output, pl.open(VOLUME, nodata=7).median(3).compute(device="cpu"))


def test_jobs(cli):
    input_formats.assert_jobs_work(cli, written(**DIRECT["checked"]) + "/raw", VOLUME)
    with pytest.raises(pl.PipelineError, match="input"):
        pl.open("in.h5/raw").save("in.h5", overwrite=True)


@pytest.mark.slow
def test_a_filter_that_netcdf4_has_too():
    pytest.importorskip("netCDF4")
    written(**CHUNKS, **hdf5plugin.BZip2())
    script = "import netCDF4, numpy, pipeline as pl; numpy.save('a', pl.open('in.h5').compute())"
    subprocess.run([sys.executable, "-c", script], check=True)
    np.testing.assert_array_equal(np.load("a.npy"), VOLUME)
