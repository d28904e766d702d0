"""Ways in which an input can change between two runs of a job.

Each generator writes an input to the current folder and yields the arguments for `pl.open`. It
then makes one change, and yields the arguments again.
"""

import os
from pathlib import Path

import generate
import numpy as np
import pytest
import tifffile
import zarr
from generate import store
from images import ome_zarr, plate
from PIL import Image

IMAGE = generate.image((32, 48), "uint8")

WORLD = "10\n0\n0\n-10\n{}\n4000000\n"

AUX = '<PAMDataset><PAMRasterBand band="1"><Scale>{}</Scale></PAMRasterBand></PAMDataset>'

JOINT = '<PAMDataset><Metadata><MDI key="NODATA_VALUES">{} 2 3</MDI></Metadata></PAMDataset>'


def replace_in_secret(path, data):
    """Replace a file's content, and keep its size and its modification time."""
    before = Path(path).stat()
    assert len(data) == before.st_size and data != Path(path).read_bytes()
    Path(path).write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def with_last_byte_changed(path):
    data = Path(path).read_bytes()
    return data[:-1] + bytes([data[-1] ^ 1])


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
    np.save("in.npy", np.tile(IMAGE, (4, 1)))  # The change lies beyond the sampled bytes.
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


# The changes are listed by the output that they would affect.
CHANGES = {
    "out.tif": [world_file, projection_file, scale_in_aux_xml, mask_file, image_within_a_file],
    "out.zarr": [
        *(holes_in_aux_xml, world_file_of_a_stack, scale_factor, categorical),
        *(file_of_the_same_size_and_time, twin_at_another_path, chunk_of_the_same_size_and_time),
    ],
    "out.ome.zarr": [position, label_colours, ome_xml, name_of_a_plate],
}

# A job copies these when it ends, so an unfinished job holds no stale copy of them.
COPIED = {"out.ome.zarr": [label_pixels, table_of_a_plate], "out.zarr": [coordinates]}
