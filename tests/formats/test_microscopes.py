"""ND2, CZI and LIF. Each read is compared with that of the format's own library."""

import json
import struct
import zipfile
from pathlib import Path
from xml.etree.ElementTree import SubElement

import generate
import numpy as np
import pytest
import tifffile
from generate import load, stopped
from input_formats import assert_names_its_extra, assert_reads
from microscope_files import attach_czi_times, czi_file, czi_planes, lif_file, nd2_file
from peaks import peak_of
from reference import assert_right, assert_same_bits
from web_server import serving

import pipeline as pl
from pipeline.core.units import Length
from pipeline.formats import open_source
from pipeline.formats.vendors.microscopes import UNEVEN_TIMES

nd2 = pytest.importorskip("nd2")
liffile = pytest.importorskip("liffile")
czi = pytest.importorskip("pylibCZIrw.czi")

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

BLUR = [{"gaussian": {"sigma": 1}}]
IMAGES = generate.image((2, 3, 2, 4, 21, 31), "uint16")  # two images with the axes tczyx
KINDS = "nd2", "czi", "lif"
UM = tuple(Length(size, -6) for size in (2, 0.25, 0.25))


def two_images(kind):
    """Write `IMAGES`, and return the file and the name of the second."""
    if kind == "nd2":
        times = np.arange(24) // 8 * 1.501
        return nd2_file("a.nd2", IMAGES.transpose(1, 0, 3, 4, 5, 2).copy(), "tpz", times=times)
    if kind == "lif":
        stored = IMAGES.transpose(0, 1, 3, 2, 4, 5).copy()
        return lif_file("a.lif", [(f"spot {n}", stored[n], "tzcyx") for n in range(2)])

    def name_scenes(root):
        parent = SubElement(SubElement(root.find(".//Image/Dimensions"), "S"), "Scenes")
        for n in range(2):
            SubElement(parent, "Scene", Index=str(n), Name=f"spot {n}")

    tiles = [each for n in range(2) for each in czi_planes(IMAGES[n], scene=n, location=(9 * n, 0))]
    attach_czi_times(czi_file("a.czi", tiles, "zstd1:", name_scenes), [10, 11.5, 13])
    return "a.czi"


def by_library(path, number):
    if path.endswith("nd2"):
        return nd2.imread(path)[:, number].swapaxes(1, 2)
    if path.endswith("lif"):
        return liffile.imread(path, number).swapaxes(1, 2)
    with czi.open_czi(path) as opened:
        indices = (dict(zip("TCZ", index, strict=True)) for index in np.ndindex(3, 2, 4))
        return np.reshape([opened.read(plane=at, scene=number) for at in indices], IMAGES.shape[1:])


@pytest.mark.parametrize("kind", KINDS)
def test_pixels_and_calibration_are_the_librarys(kind):
    path = two_images(kind)
    for number, member in (0, "0"), (1, "1"), (1, "spot 1"):
        assert_reads(f"{path}/{member}", by_library(path, number))
        assert_same_bits(by_library(path, number), IMAGES[number])
    source = open_source(f"{path}/1")
    stated = source.metadata
    assert (stated.names, stated.spacing) == (tuple("tczyx"), (None, None, *UM))
    assert (stated.interval, stated.channels, source.valid) == (1.5, ("dye 0", "dye 1"), None)
    assert stated.colours == (("00FF00", "FF00FF") if kind == "lif" else ("FF8000", "FF8001"))
    assert stated.position == {"czi": (0, 0, 0, 0, 9), "lif": (0, 0, 3, 0, 0), "nd2": None}[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_several_images_are_listed(cli, kind):
    path = two_images(kind)
    status, text, _ = cli("info", path, "--json")
    assert status and json.loads(text)["members"] == ["spot 0", "spot 1"]
    with pytest.raises(ValueError, match=rf"has no '2'\. It holds spot 0, .* in .*{path}/spot 0"):
        pl.open(f"{path}/2")
    status, text, _ = cli("info", f"{path}/1")
    assert status == 0 and kind.upper() in text and "dye 1" in text


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_job_resumes_verifies_and_is_written_down(cli, kind):
    path = two_images(kind)
    image = pl.open(f"{path}/spot 1").gaussian(1)
    stopped(image, "out.ome.zarr", 0.5, chunks=(1, 1, 4, 21, 31), tile=(1, 1, 4, 21, 31))
    words = "out.ome.zarr gaussian:sigma=1 --chunks=1,1,4,21,31 --resume --cluster=none".split()
    assert cli("run", f"{path}/0", *words)[0]
    status, text, _ = cli("run", f"{path}/1", *words)
    assert status == 0 and "resumed at" in text and f"rest of the {kind.upper()} metadata" in text
    assert_right(load("out.ome.zarr/0"), IMAGES[1], BLUR, "tczyx")
    assert cli("verify", "out.ome.zarr")[0] == 0
    image.write_job("job.yaml", output="again.ome.tif", cluster="none")
    assert cli("batch", "job.yaml")[0] == 0
    assert_same_bits(tifffile.imread("again.ome.tif"), load("out.ome.zarr/0"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_short_file_is_refused(kind):
    path = Path(two_images(kind))
    data = path.read_bytes()
    for length in 100, len(data) // 3, len(data) * 3 // 4, len(data) - 5:
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=rf"Cannot open .*{path}: it is cut short"):
            pl.open(path / "1")


@pytest.mark.parametrize(
    ("kind", "module"), [("nd2", "nd2"), ("czi", "pylibCZIrw"), ("lif", "liffile")]
)
def test_a_missing_library_gets_the_install_command(monkeypatch, kind, module):
    assert_names_its_extra(monkeypatch, two_images(kind), module, "vendor")


@pytest.mark.parametrize("kind", KINDS)
def test_from_a_web_server(kind):
    path = two_images(kind)
    with serving(Path.cwd()) as server:
        if kind == "czi":
            with pytest.raises(ValueError, match="from a disk only"):
                pl.open(f"{server.url}/{path}/1")
        else:
            assert_same_bits(pl.open(f"{server.url}/{path}/1").compute(), IMAGES[1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_colour_is_stored_blue_first_and_read_red_first(kind, dtype):
    rgb = generate.image((21, 31, 3), dtype)
    stored = rgb[..., ::-1].copy()
    if kind == "nd2":
        path = nd2_file("a.nd2", stored, "", rgb=True)
    elif kind == "czi":
        path = czi_file("a.czi", [(stored, {})])
    else:
        assert_same_bits(liffile.imread(path := lif_file("a.lif", [("a", stored, "yxs")])), rgb)
    assert_reads(path, rgb)
    pl.open(path).save("out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert tiff.pages.first.photometric == tifffile.PHOTOMETRIC.RGB
        assert_same_bits(tiff.asarray(), rgb)


@pytest.mark.parametrize("kind", ["nd2", "lif"])
def test_a_part_of_a_large_plane_is_read_alone(kind):
    plane = np.arange(4000, dtype="uint16") + np.zeros((4000, 1), "uint16")
    if kind == "nd2":
        path = nd2_file("a.nd2", plane[..., None], "")
    else:
        path = lif_file("a.lif", [("a", plane, "yx")])
    reader, out = open_source(path).reader, np.empty((300, 300), "uint16")
    peak, error = peak_of(lambda: reader.read((range(50, 350), range(70, 370)), out))
    assert peak < plane.nbytes / 4 and error is None
    assert_same_bits(out, plane[50:350, 70:370])


@pytest.mark.parametrize("compression", [0, 2])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_nd2_with_padded_rows_and_other_loops(compression, dtype):
    stored = generate.image((3, 2, 4, 5, 7, 3), dtype)
    path = nd2_file("a.nd2", stored, "zut", compression=compression)
    assert_reads(f"{path}/loop1", nd2.imread(path)[:, 1].transpose(1, 2, 0, 3, 4))


def test_the_frames_that_an_nd2_lacks_are_holes():
    stored, valid = generate.image((3, 4, 21, 31, 2), "uint16"), np.ones((3, 2, 4, 21, 31), bool)
    valid[2, :, 2:] = valid[0, :, 1] = False
    path = nd2_file("a.nd2", stored, "tz", without=[1, 10, 11])
    assert "3 of its 12 frames are missing" in open_source(path).metadata.notes[0]
    pl.open(path).gaussian(1).save("out.zarr")
    assert_right(load("out.zarr"), np.moveaxis(stored, -1, 1), BLUR, "tczyx", valid)
    np.testing.assert_array_equal(pl.open(path).compute().mask, ~valid)


@pytest.mark.parametrize(
    ("times", "interval"), [(None, 1.5), ([0, 2, 4.02], 2.01), ([0, 1.5, 60], None)]
)
def test_the_interval_is_the_measured_one(times, interval):
    path = nd2_file("a.nd2", np.ones((3, 4, 4, 1), "uint8"), "t", times=times)
    assert open_source(path).metadata.interval == interval
    assert (UNEVEN_TIMES in pl.open(path).save("out.ome.zarr").dropped) == (interval is None)


def test_nd2_files_that_the_library_would_misread_are_refused():
    stored = np.ones((3, 4, 4, 1), "uint8")
    with pytest.raises(ValueError, match="holds 3 frames, but its experiment accounts for 2"):
        pl.open(nd2_file("a.nd2", stored, "t", planned=[2]))
    with pytest.raises(ValueError, match="lossy compression"):
        pl.open(nd2_file("a.nd2", stored, "t", compression=1))
    path = Path(nd2_file("a.nd2", stored, "t"))
    path.write_bytes(path.read_bytes().replace(b"ImageDataSeq|1!", b"ImageDataSeq|7!", 1))
    with pytest.raises(OSError, match=r"ImageDataSeq\|1 is not where the file says"):
        pl.open(path).compute()
    path.write_bytes(b"\0\0\0\x0cjP  \r\n\x87\n" + bytes(99))
    with pytest.raises(ValueError, match="old kind of ND2"):
        pl.open(path)


@pytest.mark.parametrize("seed", range(6))
def test_a_czi_mosaic_is_the_librarys_and_its_gaps_are_holes(seed):
    rng, tiles, valid = np.random.default_rng(seed), [], np.zeros((2, 60, 80), bool)
    for c, y, x in np.ndindex(2, 3, 3):
        top, left = (18 * y, 24 * x) + rng.integers(0, 4, 2) * (seed % 2)
        if seed % 3 or (c, y, x) != (1, 1, 1):
            options = {"plane": {"C": c}, "location": (int(left) - 50, int(top) + 7)}
            tiles.append((rng.integers(1, 999, (20, 26), "uint16"), options))
            valid[c, top : top + 20, left : left + 26] = True
    with czi.open_czi(czi_file("a.czi", tiles)) as opened:
        expected = np.stack([opened.read(plane={"C": c})[..., 0] for c in range(2)])
        x, y, width, height = opened.total_bounding_rectangle
    valid = valid[:, y - 7 :, x + 50 :][:, :height, :width]
    assert_reads("a.czi", expected)
    source = open_source("a.czi")
    assert (source.valid is None, source.metadata.position) == (valid.all(), (0, y, x))
    pl.open("a.czi").gaussian(1).save("out.zarr", chunks=(1, 16, 16), tile=(1, 32, 32))
    assert_right(load("out.zarr"), expected, BLUR, "cyx", valid)


def test_czi_planes_that_start_late_or_are_missing():
    planes = generate.image((3, 5, 7), "float32")
    tiles = [(planes[z], {"plane": {"Z": z + 4}}) for z in (0, 2)]
    read = pl.open(czi_file("a.czi", tiles)).compute()
    assert read.mask[1].all() and not read.mask[::2].any()
    assert_same_bits(read.data[::2], planes[::2])


def czi_directory(path, edit):
    """Call `edit` with the file's bytes and the offset of each entry of its directory."""
    data = bytearray(Path(path).read_bytes())
    (directory,) = struct.unpack_from("<q", data, 84)
    at = directory + 160
    for _ in range(*struct.unpack_from("<i", data, directory + 32)):
        edit(data, at)
        at += 32 + 20 * struct.unpack_from("<i", data, at + 28)[0]
    Path(path).write_bytes(data)


def test_czi_phases_and_channels_of_another_type_are_separate_images():
    planes = generate.image((2, 5, 7), "uint16")
    czi_file("a.czi", [(planes[n], {"plane": {"T": n}}) for n in range(2)])
    Path("a.czi").write_bytes(Path("a.czi").read_bytes().replace(b"T\0\0\0", b"H\0\0\0"))
    assert_reads("a.czi/phase1", planes[1])
    czi_file("b.czi", [(planes[0].astype("uint8"), {}), (planes[1], {"plane": {"C": 1}})])
    assert_reads("b.czi/channel1", planes[1])
    assert open_source("b.czi/channel1").metadata.channels == ("dye 1",)


@pytest.mark.parametrize(
    ("letter", "offset", "value", "cause"),
    [
        (b"DV", 14, 1, "split into several files"),
        (b"DV", 6, 2**30, "cut short"),
        (b"T\0\0\0", 8, 2, "several planes each"),
        (b"X\0\0\0", 16, 3, "another resolution"),
    ],
)
def test_czi_files_that_the_library_would_misread_are_refused(letter, offset, value, cause):
    def edit(data, at):
        struct.pack_into("<i", data, data.index(letter, at) + offset, value)

    czi_directory(czi_file("a.czi", [(np.ones((5, 7), "uint8"), {})]), edit)
    with pytest.raises(ValueError, match=cause):
        pl.open("a.czi")


@pytest.mark.parametrize("axes", ["czyx", "zcyx", "zyxc", "ztyx", "tx", "zx", "czyxs"])
def test_lif_in_any_stored_order(axes):
    lengths = {"t": 4, "c": 2, "z": 5, "y": 6, "x": 7, "s": 3}
    stored = generate.image(tuple(lengths[letter] for letter in axes), "uint16")
    order = [letter for letter in "tczyxs" if letter in axes]
    lif_file("a.lif", [("a", stored, axes)])
    assert open_source("a.lif").metadata.names == tuple(order)
    assert_reads("a.lif", liffile.imread("a.lif").transpose(*map(axes.index, order)))


def test_lif_tiles_spectra_and_images_of_one_name():
    stored = generate.image((3, 6, 7), "float32")
    images = [("scan", stored, "myx"), ("same", stored, "wyx"), ("same", stored[0], "yx")]
    lif_file("a.lif", images)
    with pytest.raises(ValueError, match=r"It holds scan/tile0, scan/tile1, scan/tile2, 3, 4\."):
        pl.open("a.lif")
    assert_reads("a.lif/scan/tile2", stored[2])
    assert_reads("a.lif/3", stored)
    assert open_source("a.lif/3").metadata.channels == ("500 nm", "510 nm", "520 nm")
    assert_reads("a.lif/4", stored[0])


def test_a_lif_image_that_runs_backwards_or_was_stopped():
    def edited(**stated):
        images = [("a", np.ones((3, 6, 7), "uint8"), "zyx"), ("b", np.ones((9, 9), "uint8"), "yx")]
        lif_file("a.lif", images, lambda root: root.find(".//*[@DimID='3']").attrib.update(stated))
        return open_source("a.lif/a").metadata

    backwards = edited(Length="-4e-6")
    assert (backwards.spacing, backwards.position) == (UM, None)
    with pytest.raises(ValueError, match="a was not recorded to its end: it has 126 of 168 bytes"):
        edited(NumberOfElements="4")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_on_a_cluster(client, kind):
    image = pl.open(Path.cwd() / two_images(kind) / "1").gaussian(1)
    image.save(Path.cwd() / "out.zarr", chunks=(1, 1, 2, 16, 16), tile=(1, 1, 2, 16, 16))
    assert_right(load("out.zarr"), IMAGES[1], BLUR, "tczyx")


@pytest.mark.parametrize("kind", ["nd2", "lif"])
def test_one_image_of_a_file_in_a_zip(kind):
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write(path := two_images(kind))
    assert_reads(f"all.zip/{path}/1", IMAGES[1])
