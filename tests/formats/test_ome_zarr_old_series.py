"""The series that bioformats2raw wrote before its layout 3."""

from pathlib import Path
from xml.etree import ElementTree

import generate
import numpy as np
import pytest
import zarr
from images import levels, ome_attributes, ome_group, plate, validated

import pipeline as pl

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

LAYOUT, XML = "bioformats2raw.layout", "METADATA.ome.xml"
NAMESPACE = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
CELLS = generate.image((1, 2, 3, 16, 24), "uint16")  # tczyx
STORE, OUT = Path("raw/data.zarr"), Path("out.ome.zarr")


def old_series(layout=1, stored="tzcyx", stated="XYCZT", values=CELLS, xml=STORE.parent):
    """Write two images as bioformats2raw 0.2 does: only the OME-XML knows their axes."""
    root = ome_group(STORE, "0.4", **{LAYOUT: layout})
    sizes = " ".join(f'Size{a}="{n}"' for a, n in zip("TCZYX", values.shape, strict=True))
    images = ""
    for number in range(2):
        entry = {"version": "0.1", "datasets": [{"path": "0"}, {"path": "1"}]}
        image = root.create_group(str(number), attributes={"multiscales": [entry]})
        pixels = values.transpose(["tczyx".index(a) for a in stored]) + number
        image.create_array("0", data=pixels)
        image.create_array("1", data=pixels[..., ::2, ::2])
        images += (
            f'<Image ID="Image:{number}"><Pixels DimensionOrder="{stated}" {sizes} Type="uint16" '
            f'PhysicalSizeX="{number + 0.5}" PhysicalSizeY="0.25" PhysicalSizeZ="2">'
            '<Channel Name="DAPI"/><TiffData><UUID>a</UUID></TiffData><Plane TheZ="0"/>'
            "</Pixels></Image>"
        )
    if xml:
        (xml / XML).write_text(f'<OME xmlns="{NAMESPACE}">{images}</OME>')
    return STORE


@pytest.mark.parametrize(
    ("layout", "xml", "version"), [(1, STORE.parent, "0.4"), (2, STORE, "0.5")]
)
def test_an_old_series_becomes_one_of_layout_3(layout, xml, version, cli):
    image = pl.open(old_series(layout, xml=xml))
    assert image.axes == "tzcyx"
    assert image.save(OUT, ome_version=version).dropped == ()
    assert validated(OUT, "BioFormats2Raw").image_paths == ["0", "1"]
    assert ome_attributes(OUT / "OME")["series"] == ["0", "1"] and not (OUT / XML).exists()
    for number in range(2):
        first, second = levels(OUT / str(number))
        np.testing.assert_array_equal(first.data, CELLS + number)
        assert [first.scale[a] for a in "zyx"] == [2, 0.25, number + 0.5]
        assert (second.scale["y"], second.axes_units["y"]) == (0.5, "micrometer")
    for each in ElementTree.parse(OUT / "OME" / XML).getroot():
        (pixels,) = each
        assert pixels.get("DimensionOrder") == "XYZCT"
        tags = [child.tag.removeprefix(f"{{{NAMESPACE}}}") for child in pixels]
        assert tags == ["Channel", "MetadataOnly", "Plane"]
    assert cli("verify", OUT)[0] == 0
    image.linear(0).save(OUT, overwrite=True)
    assert not np.asarray(levels(OUT / "1")[0].data).any()


def test_one_image_or_level_of_an_old_series():
    old_series()
    for path, size in (("1", "1.5um"), ("1/0", "1.5um"), ("0/1", "1um")):
        image = pl.open(STORE / path)
        assert (image.axes, str(image._node.spec.spacing["x"])) == ("tzcyx", size)


def test_an_order_that_the_xml_does_not_state_is_found_from_the_sizes():
    assert pl.open(old_series(stored="tczyx")).axes == "tczyx"


def test_an_order_that_is_in_doubt_is_asked_for():
    values = CELLS[:, :, :2]
    source = old_series(stored="zctyx", values=values)
    with pytest.raises(pl.PipelineError, match="--axes"):
        pl.open(source)
    pl.open(source, axes="zctyx").save(OUT)
    first = levels(OUT / "0")[0]
    np.testing.assert_array_equal(first.data, values)
    assert validated(OUT, "BioFormats2Raw") and first.scale["y"] == 0.25


def test_without_the_xml_the_axes_are_those_of_version_0_1():
    pl.open(old_series(stored="tczyx", xml=None)).save(OUT)
    np.testing.assert_array_equal(levels(OUT / "0")[0].data, CELLS)
    assert validated(OUT, "BioFormats2Raw").image_paths == ["0", "1"]


def test_an_old_plate():
    plate("in.zarr", {"A/1/0": CELLS[0, 0, 0]})
    zarr.open_group("in.zarr").attrs[LAYOUT] = 2
    pl.open("in.zarr").save(OUT)
    assert validated(OUT, "HCS") and ome_attributes(OUT)[LAYOUT] == 3


def test_damaged_xml_and_an_unknown_layout_are_refused():
    file = old_series().parent / XML
    file.write_text(file.read_text()[:300])
    with pytest.raises(pl.PipelineError, match=rf"{XML} is damaged"):
        pl.open(STORE)
    ome_group("in.zarr", "0.4", **{LAYOUT: 4})
    with pytest.raises(pl.PipelineError, match="layout 4"):
        pl.open("in.zarr")
