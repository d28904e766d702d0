"""Write small ND2, CZI and LIF files. Only CZI has a writer on PyPI."""

import struct
import zlib
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

import numpy as np
import pytest

_ND2_TYPES = {bool: "bool", int: "lx_int32", float: "double", str: "CLxStringW"}


def _variant(parent, stated):
    for name, value in stated.items():
        if isinstance(value, dict):
            _variant(SubElement(parent, name, runtype="CLxListVariant"), value)
        else:
            text = str(value).lower() if isinstance(value, bool) else str(value)
            SubElement(parent, name, runtype=_ND2_TYPES[type(value)], value=text)
    return parent


def _loop(letter, count, period):
    if letter == "t":
        return 1, {"uiCount": count, "dStart": 0.0, "dPeriod": period, "dDuration": 0.0}
    if letter == "z":
        return 4, {"uiCount": count, "dZStep": 2.0}
    points = {f"i{n}": {"dPosX": 100.0 * n, "dPosName": f"spot {n}"} for n in range(count)}
    return (2, {"Points": points}) if letter == "p" else (7, {"uiCount": count})


def nd2_file(
    path, pixels, loops, *, rgb=False, compression=2, without=(), times=None, planned=None
):
    """Write an ND2 of version 2.1 with pixels of 0.25 x 2 um, and frames planned 1.5 s apart.

    `pixels` has an axis for each of `loops` (t, z, p or u), then y, x and the stored components.
    """
    *counts, height, width, depth = pixels.shape
    row = -(-width * depth * pixels.itemsize // 4) * 4
    experiment = {}
    for letter, count in reversed(list(zip(loops, planned or counts, strict=True))):
        kind, settings = _loop(letter, count, 1500.0)
        inner = {"ppNextLevelEx": {"i0": experiment}} if experiment else {}
        experiment = {"eType": kind, "uLoopPars": settings, **inner}
    channels = {
        f"a{n}": {
            "sDescription": f"dye {n}",
            "uiColor": 0x0080FF + (n << 16),
            "uiCompCount": 3 if rgb else 1,
            "pFluorescentProbe": {"m_sName": ""},
        }
        for n in range(depth // 3 if rgb else depth)
    }
    frames = pixels.reshape(-1, height, width * depth).view("uint8")
    bits = 8 * pixels.itemsize
    documents = {
        "ImageAttributes": {
            "uiWidth": width,
            "uiWidthBytes": row,
            "uiHeight": height,
            "uiComp": depth,
            "uiBpcInMemory": bits,
            "uiBpcSignificant": bits,
            "uiSequenceCount": len(frames),
            "eCompression": compression,
        },
        "ImageMetadataSeq|0": {
            "bCalibrated": True,
            "dCalibration": 0.25,
            "sPicturePlanes": {"uiCount": len(channels), "sPlaneNew": channels},
        },
        **({"ImageMetadata": experiment} if experiment else {}),
    }
    chunks = {name: tostring(_variant(Element("variant"), v)) for name, v in documents.items()}
    if times is not None:
        chunks["CustomData|AcqTimesCache"] = (1000 * np.array(times, "<f8")).tobytes()
    for number, frame in enumerate(frames):
        if number not in without:
            data = np.pad(frame, [(0, 0), (0, row - frame.shape[1])], constant_values=9).tobytes()
            chunks[f"ImageDataSeq|{number}"] = bytes(8) + (
                data if compression else zlib.compress(data)
            )

    with Path(path).open("wb") as file:

        def add(name, data, name_bytes=4072):
            start = file.tell()
            file.write(struct.pack("<IIQ", 0x0ABECEDA, name_bytes, len(data)))
            file.write(name.ljust(name_bytes, b"\0") + data)
            return name + struct.pack("<QQ", start, len(data))

        add(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver2.1".ljust(64, b"\0"), 32)
        listed = b"".join(add(f"{name}!".encode(), data) for name, data in chunks.items())
        end = b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", file.tell())
        add(b"ND2 FILEMAP SIGNATURE NAME 0001!", listed + end)
    return path


def czi_file(path, tiles, compression=None, xml=None):
    """Write (pixels, options of `write`) pairs, with pixels of 0.25 x 2 um.

    `xml` is a function that edits the metadata's root element.
    """
    czi = pytest.importorskip("pylibCZIrw.czi")
    count = 1 + max(options.get("plane", {}).get("C", 0) for _, options in tiles)
    shown = {
        n: czi.ChannelDisplaySettingsDataClass(
            True, czi.TintingMode.Color, czi.Rgb8Color(255, 128, n), 0, 1
        )
        for n in range(count)
    }
    with czi.create_czi(str(path), compression_options=compression) as writer:
        for pixels, options in tiles:
            writer.write(pixels, **options)
        names = {n: f"dye {n}" for n in range(count)}
        writer.write_metadata("test", names, 0.25e-6, 0.25e-6, 2e-6, display_settings=shown)
    if xml:
        with czi.edit_czi(str(path)) as editor, editor.edit_session() as session:
            xml(root := fromstring(session.get_xml()))
            session.set_xml(tostring(root, "unicode"))
    return path


def czi_planes(pixels, **options):
    """The `tiles` of an image with the axes t, c, z, y and x."""
    return [
        (pixels[index], {"plane": dict(zip("TCZ", index, strict=True)), **options})
        for index in np.ndindex(pixels.shape[:3])
    ]


def attach_czi_times(path, times):
    """Append the attachment in which ZEN records the time points, and a directory for it."""

    def segment(name, data):
        return struct.pack("<16sqq", name, len(data), len(data)) + data

    data = bytearray(Path(path).read_bytes())
    stamps = struct.pack(f"<ii{len(times)}d", 8 + 8 * len(times), len(times), *times)
    entry = struct.pack("<2s10xqi16x8s80s", b"A1", len(data), 0, b"CZTIMS", b"TimeStamps")
    data += segment(b"ZISRAWATTACH", struct.pack("<i12x128s112x", len(stamps), entry) + stamps)
    data[104:112] = struct.pack("<q", len(data))
    Path(path).write_bytes(data + segment(b"ZISRAWATTDIR", struct.pack("<i252x", 1) + entry))


_LIF_DIMENSIONS = {
    "x": (1, 0.25e-6, "m"),
    "y": (2, 0.25e-6, "m"),
    "z": (3, 2e-6, "m"),
    "t": (4, 1.5, "s"),
    "w": (5, 10e-9, "m"),
    "m": (10, 1, ""),
}


def lif_file(path, images, edit=None):
    """Write (name, pixels, axes) triples with pixels of 0.25 x 2 um, and frames 1.5 s apart.

    The axes are in stored order. Beyond tczyx, s is blue, green and red, w is the wavelength from
    500 nm and m is the tile. `edit` is a function that changes the XML's root element.
    """
    root, blocks = Element("LMSDataContainerHeader", Version="2"), []
    children = SubElement(SubElement(root, "Element", Name="project"), "Children")

    def add(parent, tag, **stated):
        return SubElement(parent, tag, {key: str(value) for key, value in stated.items()})

    for number, (name, pixels, axes) in enumerate(images):
        element = add(children, "Element", Name=name)
        described = add(add(add(element, "Data"), "Image"), "ImageDescription")
        channels, dimensions = add(described, "Channels"), add(described, "Dimensions")
        sizes = dict(zip(axes, pixels.shape, strict=True))
        strides = dict(zip(axes, pixels.strides, strict=True))
        for c, s in np.ndindex(sizes.get("c", 1), sizes.get("s", 1)):
            channel = add(
                channels,
                "ChannelDescription",
                DataType=int(pixels.dtype.kind == "f"),
                ChannelTag=3 - s if "s" in axes else 0,
                Resolution=8 * pixels.itemsize,
                LUTName=["Green", "Magenta", "Glow"][c],
                BytesInc=c * strides.get("c", 0) + s * pixels.itemsize,
                **dict.fromkeys(["NameOfMeasuredQuantity", "Unit"], ""),
                **dict.fromkeys(["Min", "Max", "IsLUTInverted", "BitInc"], 0),
            )
            dye = add(channel, "ChannelProperty")
            add(dye, "Key").text, add(dye, "Value").text = "DyeName", f"Leica/dye {c}"
        for letter in (each for each in _LIF_DIMENSIONS if each in axes):
            code, step, unit = _LIF_DIMENSIONS[letter]
            add(
                dimensions,
                "DimensionDescription",
                DimID=code,
                NumberOfElements=sizes[letter],
                Origin={"z": 6e-6, "w": 500e-9}.get(letter, 0),
                Length=step * (sizes[letter] - 1),
                Unit=unit,
                BytesInc=strides[letter],
                BitInc=0,
            )
        add(element, "Memory", Size=pixels.nbytes, MemoryBlockID=f"MemBlock_{number}")
        label = f"MemBlock_{number}".encode("utf-16-le")
        header = 0x70, len(label) + 14, 0x2A, pixels.nbytes, 0x2A, len(label) // 2
        blocks += [struct.pack("<IIBQBI", *header), label, pixels.tobytes()]
    if edit:
        edit(root)
    xml = tostring(root, "unicode").encode("utf-16-le")
    header = struct.pack("<IIBI", 0x70, len(xml) + 5, 0x2A, len(xml) // 2)
    Path(path).write_bytes(b"".join([header, xml, *blocks]))
    return path
