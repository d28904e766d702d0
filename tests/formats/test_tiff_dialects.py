"""TIFFs as instruments and scripts write them. tifffile writes their tags here, and reads them."""

import json
import struct
import uuid
from pathlib import Path

import generate
import numpy as np
import pytest
import tifffile
from reference import assert_same_bits

import pipeline as pl

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

STACK = generate.image((3, 2, 32, 48), "uint16")
PLANE = STACK[0, 0]


def spacing(name):
    return {a: str(size) for a, size in pl.open(name)._node.spec.spacing.items()}


def tagged(code, data, pixels=PLANE, kind="B", **options):
    tags = [(code, kind, len(data), data, True)]
    tifffile.imwrite("in.tif", pixels, extratags=tags, metadata=None, photometric=1, **options)
    return "in.tif"


def test_an_aperio_slide():
    rgb = generate.image((64, 96, 3), "uint8")
    with tifffile.TiffWriter("in.svs") as file:
        text = "Aperio Image Library v12\r\n96x64 (32x32) JPEG/RGB|AppMag = 20|MPP = 0.4990"
        file.write(rgb, tile=(32, 32), description=text, metadata=None)
        file.write(rgb[::4, ::4], description=text, metadata=None)
    assert spacing("in.svs") == {"y": "0.499um", "x": "0.499um"} and spacing("in.svs/1") == {}
    assert pl.open("in.svs").gaussian("1um").plan().halo == (8, 8, 0)
    assert_same_bits(pl.open("in.svs").compute(), rgb)


def test_electron_microscopes():
    fei = "[Scan]\r\nPixelWidth=2.5e-009\r\nPixelHeight=3e-009\r\n"
    assert spacing(tagged(34682, fei, kind="s", resolution=(28, 28), resolutionunit=3)) == {
        "y": "3nm",
        "x": "2.5nm",
    }
    screen = "0\r\nAP_PIXEL_SIZE\r\nPixel Size = 1.5 nm\r\n"
    assert spacing(tagged(34118, screen, kind="s"))["x"] == "32nm"
    own = f"{screen}AP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 7.5 µm\r\n".encode("cp1252")
    assert spacing(tagged(34118, own))["x"] == "7.5um"


@pytest.mark.parametrize(("state", "expected"), [("on", {"y": "0.2um", "x": "0.1um"}), ("off", {})])
def test_metaseries(state, expected):
    stated = {
        "state": ("bool", state),
        "x": ("float", 0.1),
        "y": ("float", 0.2),
        "units": ("", "um"),
    }
    text = "".join(
        f'<prop id="spatial-calibration-{key}" type="{kind}" value="{value}"/>'
        for key, (kind, value) in stated.items()
    )
    description = f"<MetaData><PlaneInfo>{text}</PlaneInfo></MetaData>"
    tifffile.imwrite("in.tif", PLANE, description=description, software="MetaSeries", metadata=None)
    assert spacing("in.tif") == expected


def test_zeiss_lsm():
    stack = STACK.swapaxes(0, 1)
    info = np.zeros((), np.dtype(tifffile.TIFF.CZ_LSMINFO))
    stated = {"MagicNumber": 67127628, "StructureSize": info.nbytes, "DataType": 2}
    stated |= dict(
        zip(
            ("DimensionZ", "DimensionChannels", "DimensionY", "DimensionX"),
            stack.shape,
            strict=True,
        )
    )
    stated |= {"DimensionTime": 1, "VoxelSizeZ": 2e-6, "VoxelSizeY": 3e-7, "VoxelSizeX": 1e-7}
    for key, value in stated.items():
        info[key] = value
    plain = {"metadata": None, "photometric": 1, "planarconfig": 2}
    with tifffile.TiffWriter("in.lsm") as file:
        for number, plane in enumerate(stack):
            tags = [(34412, "B", info.nbytes, info.tobytes())] * (not number)
            file.write(plane, extratags=tags, **plain)
            file.write(np.zeros((3, 8, 8), "uint8"), subfiletype=1, **plain)
    assert spacing("in.lsm") == {"z": "2um", "y": "0.3um", "x": "0.1um"}
    assert_same_bits(pl.open("in.lsm").compute(), tifffile.imread("in.lsm"))


def test_fluoview():
    header = np.zeros((), np.dtype(tifffile.TIFF.MM_HEADER))
    axes = [("X", 48, 0.5, "µm"), ("Y", 32, 0.25, "µm"), ("Z", 2, -3, "µm"), ("Time", 3, 40, "ms")]
    for number, (name, length, step, unit) in enumerate(axes):
        header["Dimensions"][number] = name, length, 0, step, unit.encode("cp1252")
    tags = [(34361, "B", header.nbytes, header.tobytes(), True), (34362, "d", 8, (0,) * 8, False)]
    tifffile.imwrite("in.tif", STACK, extratags=tags, metadata=None, photometric=1)
    assert spacing("in.tif") == {"z": "3um", "y": "0.25um", "x": "0.5um"}
    assert pl.open("in.tif")._node.spec.metadata.interval == 0.04


def test_olympus_sis():
    offset = 2000
    start = struct.pack("<4s6x5h6x32sH", b"SIS0", 0, 0, 1, 0, 100, b"", 1)
    tagged(33560, start + struct.pack("<hhI", 1, 1, offset), PLANE[:4, :4])
    general = struct.pack("<10xhdd8xd2x34s32s", -9, 250, 500, 20, b"", b"")
    Path("in.tif").write_bytes(Path("in.tif").read_bytes().ljust(offset, b"\0") + general)
    assert spacing("in.tif") == {"y": "0.5um", "x": "0.25um"}


def test_a_plane_from_micro_manager():
    assert spacing(tagged(51123, json.dumps({"PixelSizeUm": 0.65}), kind="s"))["x"] == "0.65um"
    assert spacing(tagged(51123, json.dumps({"PixelSizeUm": 0}), kind="s")) == {}


def test_akoya():
    with tifffile.TiffWriter("in.qptiff") as file:
        for plane, name, colour in zip(
            STACK[0], ("DAPI", "Cy5"), ("0,0,255", "255,0,0"), strict=True
        ):
            text = f"<Description><Name>{name}</Name><Color>{colour}</Color></Description>"
            resolution = {"resolution": (20000, 20000), "resolutionunit": 3}
            file.write(
                plane, description=text, software="PerkinElmer-QPI", metadata=None, **resolution
            )
    metadata = pl.open("in.qptiff")._node.spec.metadata
    assert (metadata.channels, metadata.colours) == (("DAPI", "Cy5"), ("0000FF", "FF0000"))
    assert pl.open("in.qptiff").gaussian("1um").plan().halo == (0, 8, 8)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(("frames", "axes"), [(STACK[:, 0], "zyx"), (STACK, "tzyx")])
def test_frames_that_were_appended_one_by_one(frames, axes, compression):
    for frame in frames:
        tifffile.imwrite("in.tif", frame, append=True, compression=compression)
    image = pl.open("in.tif")
    assert image.axes == axes and image.save("out.zarr").dropped == ()
    assert_same_bits(pl.open("out.zarr").compute(), frames)
    assert_same_bits(pl.open("in.tif/2").compute(), frames[2])
    tifffile.imwrite("in.tif", frames[0] > 0, append=True)
    with pytest.raises(ValueError, match="It holds 0, 1, 2, 3"):
        pl.open("in.tif")


def with_a_companion(images, companion="set.companion.ome"):
    """Write each plane of each image to its own file, and the metadata to `companion`."""
    start = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{}">'
    text, planes = start.format("urn:all"), {}
    for number, image in enumerate(images):
        text += (
            f'<Image ID="Image:{number}"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="48" '
        )
        text += 'SizeY="32" SizeC="2" SizeZ="3" SizeT="1" PhysicalSizeZ="2">'
        for z, c in np.ndindex(3, 2):
            name, own = f"s{number}_{c}{z}.ome.tif", uuid.uuid4().urn
            text += f'<TiffData FirstZ="{z}" FirstC="{c}" IFD="0">'
            text += f'<UUID FileName="{name}">{own}</UUID></TiffData>'
            planes[name] = own, image[z, c]
        text += "</Pixels></Image>"
    Path(companion).write_text(text := f"{text}</OME>")
    for name, (own, plane) in planes.items():
        stub = f'{start.format(own)}<BinaryOnly MetadataFile="{companion}" UUID="urn:all"/></OME>'
        stated = text.replace("urn:all", own) if name == companion else stub
        tifffile.imwrite(name, plane, description=stated, metadata=None)


@pytest.mark.parametrize("companion", ["set.companion.ome", "s0_00.ome.tif"])
def test_planes_whose_metadata_is_in_another_file(cli, companion):
    with_a_companion([STACK], companion)
    for name in ("s0_12.ome.tif", companion, ".", "s0_*.tif"):
        assert pl.open(name).axes == "zcyx" and spacing(name) == {"z": "2um"}
        assert_same_bits(pl.open(name).compute(), STACK)
    pl.open(companion).median(3).save("out.zarr")
    assert "recomputed" in cli("verify", "out.zarr")[1]
    Path("s0_01.ome.tif").unlink()
    with pytest.raises(ValueError, match=r"Cannot open s0_12\.ome\.tif"):
        pl.open("s0_12.ome.tif")


def test_a_companion_of_several_images():
    with_a_companion([STACK, STACK[::-1]])
    with pytest.raises(ValueError, match=r"Name one, as in set\.companion\.ome/0"):
        pl.open("set.companion.ome")
    for name in ("set.companion.ome/1", "s1_01.ome.tif"):
        assert_same_bits(pl.open(name).compute(), STACK[::-1])
    Path("set.companion.ome").write_text(Path("set.companion.ome").read_text()[:500])
    for name in ("set.companion.ome", "s1_01.ome.tif"):
        with pytest.raises(ValueError, match="cut short"):
            pl.open(name)
