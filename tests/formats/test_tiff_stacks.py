"""Stacks from MetaMorph, Micro-Manager and ScanImage, built from their formats' descriptions."""

import json
import struct
from pathlib import Path

import generate
import numpy as np
import pytest
import tifffile
from reference import assert_same_bits

import pipeline as pl

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

PLANES = generate.image((24, 16, 20), "uint16")


def stated(name):
    spec = pl.open(name)._node.spec
    return spec.axes, {a: str(size) for a, size in spec.spacing.items()}, spec.metadata.interval


def ifd(pixels_at, following, *more):
    """Return a plane's IFD. Each of `more` is a tag's code, type, count and value or offset."""
    plain = {256: 20, 257: 16, 258: 16, 259: 1, 262: 1, 273: pixels_at, 277: 1, 278: 16, 279: 640}
    tags = sorted([*((code, 4, 1, value) for code, value in plain.items()), *more])
    entries = b"".join(struct.pack("<HHII", *tag) for tag in tags)
    return struct.pack("<H", len(tags)) + entries + struct.pack("<I", following)


def metamorph(distances, is_calibrated=True):
    count = len(distances)
    sizes = struct.pack("<5I4s", 1, 4, 1, 2, 3, b"um")
    first = struct.pack("<8I", 3, is_calibrated, 4, 8, 5, 16, 6, 24)
    second = b"".join(
        struct.pack("<6I", round(distance * 100), 100, *(2460000, 250 * number) * 2)
        for number, distance in enumerate(distances)
    )
    start = 64 + len(second)
    tags = ifd(start, 0, (33628, 4, 4, 32), (33629, 5, count, 64))
    header = struct.pack("<4sI", b"II*\0", start + PLANES[:count].nbytes)
    Path("in.stk").write_bytes(header + sizes + first + second + PLANES[:count].tobytes() + tags)
    return "in.stk"


def test_metamorph():
    plane = {"y": "0.5um", "x": "0.25um"}
    assert stated(metamorph([1.5] * 4)) == ("zyx", {"z": "1.5um"} | plane, None)
    assert_same_bits(pl.open("in.stk").compute(), PLANES[:4])
    assert stated(metamorph([1, 1, 2, 4])) == ("zyx", plane, None)
    assert stated(metamorph([0] * 4)) == ("tyx", plane, None)
    assert stated(metamorph([1.5] * 4, is_calibrated=False)) == ("zyx", {}, None)


def micro_manager(name, planes, indices, description="", **summary):
    """Write planes whose `indices` are their channel, slice, frame and position."""
    summary = {"MicroManagerVersion": "2.0", "Prefix": "a", "SlicesFirst": True} | summary
    summary |= {"ChNames": ["DAPI", "GFP"], "z-step_um": -1.5, "Interval_ms": 250}
    text, own = json.dumps(summary).encode(), json.dumps({"PixelSizeUm": 0.65}).encode() + b"\0"
    description = description.encode().ljust(8) + b"\0"
    own_at = 40 + len(text)
    start, length = own_at + len(own) + len(description), 162 + planes[0].nbytes
    more = (270, 2, len(description), own_at + len(own)), (51123, 2, len(own), own_at)
    body, index_map = b"", struct.pack("<II", 3453623, len(planes))
    for number, (plane, index) in enumerate(zip(planes, indices, strict=True), 1):
        at = start + len(body)
        following = (at + length) * (number < len(planes))
        body += ifd(at + 162, following, *more).ljust(162, b"\0") + plane.tobytes()
        index_map += struct.pack("<5I", *index, at)
    end = start + len(body) + len(index_map)
    offsets = 54773648, start + len(body), 483765892, end, 0, 0, 2355492, len(text)
    header = struct.pack("<4s9I", b"II*\0", start, *offsets)
    display = struct.pack("<II2s", 347834724, 2, b"{}")
    Path(name).write_bytes(header + text + own + description + body + index_map + display)
    return name


def test_micro_manager():
    indices = [(c, z, t, 0) for t, z, c in np.ndindex(4, 3, 2)]
    name = micro_manager("a_MMStack.ome.tif", PLANES, indices, Frames=4, Slices=3, Channels=2)
    expected = "tzcyx", {"z": "1.5um", "y": "0.65um", "x": "0.65um"}, 0.25
    assert stated(name) == expected
    assert_same_bits(pl.open(name).compute(), tifffile.imread(name))
    pl.open(name).save("out.tif")
    assert stated("out.tif") == expected
    assert pl.open("out.tif")._node.spec.channels == ("DAPI", "GFP")
    assert_same_bits(tifffile.imread("out.tif"), PLANES.reshape(4, 3, 2, 16, 20))


def test_micro_manager_in_several_files():
    indices = [(c, 0, t, 0) for t, c in np.ndindex(12, 2)]
    for name, part in (("a_MMStack.ome.tif", slice(10)), ("a_MMStack_1.ome.tif", slice(10, 24))):
        micro_manager(name, PLANES[part], indices[part], Frames=12, Channels=2)
    image = pl.open("a_MMStack.ome.tif")
    assert_same_bits(image.compute(), PLANES.reshape(12, 2, 16, 20))
    with pytest.raises(ValueError, match="is the input"):
        image.save("a_MMStack_1.ome.tif", overwrite=True)


def test_micro_managers_positions_are_filtered_apart():
    from scipy import ndimage

    for position, planes in enumerate(PLANES.reshape(2, 12, 16, 20)):
        indices = [(c, z, 0, position) for z, c in np.ndindex(6, 2)]
        sizes = {"Frames": 1, "Slices": 6, "Channels": 2, "Positions": 2}
        micro_manager(f"a_MMStack_Pos{position}.ome.tif", planes, indices, **sizes)
    expected = ndimage.maximum_filter(PLANES.reshape(2, 6, 2, 16, 20), (1, 3, 1, 3, 3))
    assert_same_bits(pl.open("a_MMStack_Pos1.ome.tif").maximum(3).compute(), expected)


def scanimage(**settings):
    settings = {"hChannels.channelSave": "[1;2]", "hStackManager.stackZStepSize": 2} | {
        key.replace("_", ".") if "_" in key else f"hStackManager.{key}": value
        for key, value in settings.items()
    }
    text = "".join(f"SI.{key} = {value}\n" for key, value in settings.items()).encode() + b"\0"
    with tifffile.TiffWriter("in.tif", bigtiff=True) as file:
        file.filehandle.write(struct.pack("<4I", 117637889, 4, len(text), 0) + text)
        for plane in PLANES:
            file.write(plane, software="SI.LINE_FORMAT_VERSION = 1", metadata=None)
    return "in.tif"


FAST = {"framesPerSlice": 1, "numSlices": 3}


@pytest.mark.parametrize(
    ("settings", "axes", "shape", "step"),
    [
        ({"numSlices": 12, "framesPerSlice": 1}, "zc", (12, 2), "2um"),
        (
            {"numSlices": 4, "framesPerSlice": 3, "actualStackZStepSize": -3},
            "ztc",
            (4, 3, 2),
            "3um",
        ),
        (
            {"numSlices": 12, "framesPerSlice": 4, "hScan2D_logAverageFactor": 4},
            "zc",
            (12, 2),
            "2um",
        ),
        ({"numSlices": 50, "framesPerSlice": 1}, "zc", (12, 2), "2um"),  # it was stopped early
        (
            {"numSlices": 12, "framesPerSlice": 1, "stackDefinition": "'arbitrary'"},
            "zc",
            (12, 2),
            None,
        ),
        ({"numSlices": 1, "framesPerSlice": "Inf"}, "tc", (12, 2), None),
        ({"numSlices": 1, "framesPerSlice": 600}, "tc", (12, 2), None),
        (FAST | {"enable": "false"}, "tc", (12, 2), None),
        (FAST, "tzc", (4, 3, 2), "2um"),
        (FAST | {"numFramesPerVolumeWithFlyback": 4}, "tzc", (3, 4, 2), "2um"),
        (FAST | {"hFastZ_enable": "true", "hFastZ_numFramesPerVolume": 4}, "tzc", (3, 4, 2), "2um"),
        (FAST | {"numSlices": 5}, "zc", (12, 2), None),  # the volumes do not fill the file
    ],
)
def test_scanimage(settings, axes, shape, step):
    found, spacing, _ = stated(scanimage(**settings))
    assert (found, spacing.get("z")) == (f"{axes}yx", step)
    assert_same_bits(pl.open("in.tif").compute(), PLANES.reshape(*shape, 16, 20))
