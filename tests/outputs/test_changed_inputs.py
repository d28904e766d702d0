"""Work is skipped or resumed only if nothing that shapes the output has changed."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import dask.array as da
import generate
import numpy as np
import pytest
import tifffile
import zarr
from generate import load, snapshot, stopped, store
from images import ome_zarr, plate
from PIL import Image
from reference import assert_same_bits

import pipeline as pl
from pipeline.errors import PipelineWarning

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

IMAGE = generate.image((32, 48), "uint8")
HOW = {"chunks": 16, "tile": 16, "device": "cpu"}
WORLD = "10\n0\n0\n-10\n{}\n4000000\n"
AUX = '<PAMDataset><PAMRasterBand band="1"><Scale>{}</Scale></PAMRasterBand></PAMDataset>'
JOINT = '<PAMDataset><Metadata><MDI key="NODATA_VALUES">{} 2 3</MDI></Metadata></PAMDataset>'


def replace_in_secret(path, data):
    """By other content of the same size and modification time."""
    before = Path(path).stat()
    assert len(data) == before.st_size and data != Path(path).read_bytes()
    Path(path).write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def with_last_byte_changed(path):
    data = Path(path).read_bytes()
    return data[:-1] + bytes([data[-1] ^ 1])


# Each of these makes an input, yields the arguments of pl.open, makes one change, and yields again.


def world_file():
    tifffile.imwrite("in.tif", IMAGE)
    for east in (500000, 600000):
        Path("in.tfw").write_text(WORLD.format(east))
        yield {"source": "in.tif"}


def projection_file():
    pyproj = pytest.importorskip("pyproj")
    Image.fromarray(IMAGE).save("in.png")
    Path("in.pgw").write_text(WORLD.format(500000))
    for code in (32610, 32611):
        Path("in.prj").write_text(pyproj.CRS(code).to_wkt("WKT1_ESRI"))
        yield {"source": "in.png"}


def scale_in_aux_xml():
    tifffile.imwrite("in.tif", IMAGE)
    for scale in (0.5, 0.25):
        Path("in.tif.aux.xml").write_text(AUX.format(scale))
        yield {"source": "in.tif"}


def holes_in_aux_xml():
    tifffile.imwrite("in.tif", np.dstack([IMAGE] * 3), photometric="rgb")
    for red in (1, 9):
        Path("in.tif.aux.xml").write_text(JOINT.format(red))
        yield {"source": "in.tif"}


def mask_file():
    tifffile.imwrite("in.tif", IMAGE)
    tifffile.imwrite("in.tif.msk", np.full_like(IMAGE, 255))
    yield {"source": "in.tif"}
    replace_in_secret("in.tif.msk", with_last_byte_changed("in.tif.msk"))
    yield {"source": "in.tif"}


def world_file_of_a_stack():
    Path("in").mkdir()
    for plane in "01":
        tifffile.imwrite(f"in/{plane}.tif", IMAGE)
    for east in (500000, 600000):
        for plane in "01":
            Path(f"in/{plane}.tfw").write_text(WORLD.format(east))
        yield {"source": "in"}


def scale_factor():
    store("in.zarr", IMAGE)
    for scale in (0.1, 0.01):
        zarr.open_array("in.zarr").attrs["scale_factor"] = scale
        yield {"source": "in.zarr"}


def position():
    ome_zarr("in.zarr", IMAGE, "yx", shift=[7.0, 1.0])
    yield {"source": "in.zarr"}
    Path("in.zarr/.zattrs").write_text(Path("in.zarr/.zattrs").read_text().replace("7.0", "8.0"))
    yield {"source": "in.zarr"}


def categorical():
    store("in.zarr", IMAGE)
    yield {"source": "in.zarr"}
    yield {"source": "in.zarr", "categorical": True}


def image_within_a_file():
    for values in (IMAGE, IMAGE[::-1]):
        tifffile.imwrite("in.tif", values, append=True)
    yield {"source": "in.tif/0"}
    yield {"source": "in.tif/1"}


def file_of_the_same_size_and_time():
    np.save("in.npy", np.tile(IMAGE, (4, 1)))  # longer than the start that is sampled
    yield {"source": "in.npy"}
    replace_in_secret("in.npy", with_last_byte_changed("in.npy"))
    yield {"source": "in.npy"}


def twin_at_another_path():
    for name, last in (("a.npy", 1), ("b.npy", 2)):
        np.save(name, np.vstack([IMAGE] * 4 + [np.full_like(IMAGE, last)]))
        os.utime(name, (10**9, 10**9))
    yield {"source": "a.npy"}
    yield {"source": "b.npy"}


def chunk_of_the_same_size_and_time():
    store("in.zarr", IMAGE, chunks=(8, 8), compressors=None)
    yield {"source": "in.zarr"}
    replace_in_secret("in.zarr/c/0/5", with_last_byte_changed("in.zarr/c/0/5"))
    yield {"source": "in.zarr"}


def label_colours():
    ome_zarr("in.zarr", IMAGE, "yx", labels=IMAGE // 64)
    yield {"source": "in.zarr"}
    zarr.open_group("in.zarr/labels/cells").attrs["image-label"] = {"colors": []}
    yield {"source": "in.zarr"}


def ome_xml():
    ome_zarr("in.zarr", IMAGE, "yx")
    Path("in.zarr/OME").mkdir()
    for name in "ab":
        Path("in.zarr/OME/METADATA.ome.xml").write_text(f'<OME><Image Name="{name}"/></OME>')
        yield {"source": "in.zarr"}


def name_of_a_plate():
    plate("in.zarr", {"A/1/0": IMAGE, "A/2/0": IMAGE})
    for name in "ab":
        attributes = zarr.open_group("in.zarr").attrs
        attributes["plate"] = attributes["plate"] | {"name": name}
        yield {"source": "in.zarr"}


def label_pixels():
    ome_zarr("in.zarr", IMAGE, "yx", labels=IMAGE // 64)
    yield {"source": "in.zarr"}
    zarr.open_array("in.zarr/labels/cells/s0")[0, 0] = 99
    yield {"source": "in.zarr"}


def table_of_a_plate():
    plate("in.zarr", {"A/1/0": IMAGE, "A/2/0": IMAGE})
    Path("in.zarr/tables").mkdir()
    for text in "ab":
        Path("in.zarr/tables/wells.csv").write_text(text)
        yield {"source": "in.zarr"}


def coordinates():
    xr = pytest.importorskip("xarray")
    xr.Dataset({"v": (("y", "x"), IMAGE)}, {"x": np.arange(48.0)}).to_zarr("in.zarr", zarr_format=2)
    yield {"source": "in.zarr"}
    zarr.open_array("in.zarr/x")[...] += 100
    yield {"source": "in.zarr"}


CHANGES = {
    "out.tif": [world_file, projection_file, scale_in_aux_xml, mask_file, image_within_a_file],
    "out.zarr": [
        *(holes_in_aux_xml, world_file_of_a_stack, scale_factor, categorical),
        *(file_of_the_same_size_and_time, twin_at_another_path, chunk_of_the_same_size_and_time),
    ],
    "out.ome.zarr": [position, label_colours, ome_xml, name_of_a_plate],
}
# A job copies these when it ends, so an unfinished one has none that could be out of date.
COPIED = {"out.ome.zarr": [label_pixels, table_of_a_plate], "out.zarr": [coordinates]}


def cases(*tables):
    pairs = ((each, name) for table in tables for name in table for each in table[name])
    return [pytest.param(each, name, id=each.__name__) for each, name in pairs]


def filtered(arguments):
    return pl.open(**arguments).maximum(3, along="yx")


@pytest.mark.parametrize(("change", "output"), cases(CHANGES, COPIED))
def test_an_output_is_skipped_until_the_change(change, output):
    states = change()
    filtered(before := next(states)).save(output, **HOW)
    assert filtered(before).save(output, resume=True, **HOW).workers == 0
    after = next(states)
    with pytest.raises(FileExistsError, match="left alone"):
        filtered(after).save(output, resume=True, **HOW)
    shutil.rmtree(f"{output}/tables", ignore_errors=True)  # overwrite would not delete these
    assert filtered(after).save(output, resume=True, overwrite=True, **HOW).resumed == 0
    assert filtered(after).save(output, resume=True, **HOW).workers == 0


@pytest.mark.parametrize(("change", "output"), cases(CHANGES))
def test_an_unfinished_job_is_refused_after_the_change(change, output):
    states = change()
    stopped(filtered(next(states)), output, 0.5, **HOW)
    image, kept = filtered(next(states)), snapshot(work := Path(f".{output}.partial/array"))
    with pytest.raises(ValueError, match="Cannot resume"):
        image.save(output, resume=True, **HOW)
    assert snapshot(work) == kept


@pytest.mark.parametrize(
    ("change", "output", "read"),
    [
        (label_pixels, "out.ome.zarr", lambda: load("out.ome.zarr/labels/cells/0")[0, 0] == 99),
        (
            table_of_a_plate,
            "out.ome.zarr",
            lambda: Path("out.ome.zarr/tables/wells.csv").read_text() == "b",
        ),
        (coordinates, "out.zarr", lambda: load("out.zarr/x")[0] == 100),
    ],
)
def test_a_resumed_job_copies_members_as_they_are_then(change, output, read):
    states = change()
    stopped(filtered(next(states)), output, 0.5, **HOW)
    image = filtered(next(states))
    assert image.save(output, resume=True, **HOW).resumed >= 0.4 and read()
    assert image.save(output, resume=True, **HOW).workers == 0


def test_another_process_finds_the_same_fingerprint():
    ome_zarr("in.zarr", IMAGE, "yx", labels=IMAGE // 64)
    zarr.open_array("in.zarr/s0").attrs.update(dict.fromkeys("abcdefgh", 1))
    script = """if True:
        import pipeline as pl
        NAMES = set("abcdefgh")
        image = pl.open("in.zarr").map(lambda block: block + len(NAMES))
        print(image.save("out.ome.zarr", resume=True, device="cpu").resumed)"""
    runs = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert list(map(float, runs)) == [0, 1]


def test_a_repair_redoes_the_tiles_of_a_chunk_that_was_replaced_in_secret():
    store("in.zarr", IMAGE, chunks=(16, 16), compressors=None)
    last = Path("in.zarr/c/1/2")
    whole = last.read_bytes()
    last.write_bytes(b"damaged")
    with pytest.raises(OSError, match="c/1/2"):
        pl.open("in.zarr").save("out.zarr", **HOW)
    last.write_bytes(whole)
    replace_in_secret("in.zarr/c/0/0", with_last_byte_changed("in.zarr/c/0/0"))
    pl.open("in.zarr").save("out.zarr", resume=True, **HOW)
    assert_same_bits(load("out.zarr"), load("in.zarr"))


def test_a_file_that_is_replaced_after_it_was_opened_is_not_read_from_a_cache():
    for name, values in (("in.png", IMAGE), ("other.png", IMAGE[::-1])):
        Image.fromarray(values).save(name, compress_level=0)
    (image := pl.open("in.png")).compute()
    replace_in_secret("in.png", Path("other.png").read_bytes())
    with pytest.raises(OSError, match="changed since it was opened"):
        image.save("out.zarr")
    assert_same_bits(pl.open("in.png").compute(), IMAGE[::-1])


class Handler(http.server.SimpleHTTPRequestHandler):
    def send_header(self, keyword, value):
        if keyword != "Last-Modified" or self.server.has_validators:
            super().send_header(keyword, value)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.has_validators = f"http://127.0.0.1:{server.server_port}", True
        server.handle_error = lambda *_: None  # a client may hang up on a whole file
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_on_a_server_is_known_by_its_validator_and_its_url(server):
    next(twin_at_another_path())
    pl.open(f"{server.url}/a.npy").save("out.zarr")
    assert pl.open(f"{server.url}/a.npy").save("out.zarr", resume=True).workers == 0
    for other in ("b.npy", "a.npy?id=2"):
        with pytest.raises(FileExistsError, match=r"another (URL|query)"):
            pl.open(f"{server.url}/{other}").save("out.zarr", resume=True)


@pytest.mark.parametrize("change", ["rewritten", "removed"])
def test_a_store_on_a_server_is_known_by_the_validator_of_each_chunk(server, change):
    store("in.zarr", IMAGE, chunks=(4, 4))
    image = pl.open(f"{server.url}/in.zarr")
    stopped(image, "half.zarr", 0.5, **HOW)
    stopped(image, "out.zarr", 0.5, **HOW)
    assert image.save("out.zarr", resume=True, **HOW).resumed >= 0.5
    assert_same_bits(load("out.zarr"), IMAGE)
    assert image.save("out.zarr", resume=True, **HOW).workers == 0

    chunk = Path("in.zarr/c/0/2")  # off the diagonal, where the sampled chunks lie
    os.utime(chunk, (10**9, 10**9)) if change == "rewritten" else chunk.unlink()
    with pytest.raises(FileExistsError, match="input has changed"):
        image.save("out.zarr", resume=True, **HOW)
    with pytest.raises(ValueError, match="input has changed"):
        image.save("half.zarr", resume=True, **HOW)
    with pytest.warns(PipelineWarning, match="slices a store"):
        image[:4].save("slice.zarr", resume=True, **HOW)


def test_a_plate_that_could_not_be_resumed_starts_again(server):
    server.has_validators = False
    plate("in.zarr", {"A/1/0": IMAGE, "A/2/0": IMAGE})
    stopped(image := pl.open(f"{server.url}/in.zarr"), "out.ome.zarr", 0.7, **HOW)
    with pytest.warns(PipelineWarning, match="neither ETag"):
        assert image.save("out.ome.zarr", resume=True, **HOW).resumed == 0


@pytest.mark.parametrize(
    ("name", "why"),
    [("in.npy", "neither ETag nor"), ("in.zarr", "neither ETag nor"), (None, "only an input that")],
)
def test_an_input_whose_changes_are_hidden_is_never_skipped(cli, server, name, why):
    server.has_validators = False
    np.save("in.npy", IMAGE)
    store("in.zarr", IMAGE)
    image = pl.open(f"{server.url}/{name}" if name else da.from_zarr("in.zarr"))
    stopped(image, "out.zarr", 0.5, **HOW)
    with pytest.warns(PipelineWarning, match=why):
        assert image.save("out.zarr", resume=True, **HOW).resumed == 0
    with pytest.raises(FileExistsError, match=f"left alone: .*{why}"):
        image.save("out.zarr", resume=True, **HOW)
    assert ("recomputed 1 sample" in cli("verify", "out.zarr")[1]) == bool(name)
