"""Images in the field's formats, written and read by other people's libraries."""

import json
import struct
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest
import zarr

SIZES = {"t": 2.0, "c": 1.0, "z": 2.0, "y": 0.5, "x": 0.5}
TYPES = {"t": {"type": "time", "unit": "second"}, "c": {"type": "channel"}}


def ome_zarr(path, values, axes, version="0.4", levels=1, labels=None, shift=None, **more):
    """Smaller levels halve y and x, and hold nonsense, which no output may show."""
    is_v3, has_scales = version == "0.5", version >= "0.4"
    stated = {"datasets": [{"path": f"s{level}"} for level in range(levels)]}
    if version >= "0.3":
        usual = {"type": "space", "unit": "micrometer"}
        stated["axes"] = [{"name": a} | TYPES.get(a, usual) if has_scales else a for a in axes]
    for level, dataset in enumerate(stated["datasets"]) if has_scales else ():
        steps = {
            "scale": [SIZES[a] * 2 ** (level * (a in "yx")) for a in axes],
            "translation": shift,
        }
        dataset["coordinateTransformations"] = [{"type": k, k: v} for k, v in steps.items() if v]
    group = ome_group(
        path, version, multiscales=[stated | ({} if is_v3 else {"version": version})], **more
    )
    for level in range(levels):
        pixels = values[tuple(slice(None, None, 2 ** (level * (a in "yx"))) for a in axes)]
        layout = {"chunks": tuple(16 if a in "yx" else 2 for a in axes)}
        layout |= {"dimension_names": list(axes)} if is_v3 else {}
        group.create_array(f"s{level}", data=np.ones_like(pixels) if level else pixels, **layout)
    if labels is not None:
        ome_group(f"{path}/labels", version, labels=["cells"])
        marks = {"image-label": {"colors": [{"label-value": 1, "rgba": [1, 2, 3, 4]}]}}
        ome_zarr(f"{path}/labels/cells", labels, axes, version, levels, **marks)
    return path


def ome_group(path, version, **stated):
    if version == "0.5":
        return zarr.create_group(str(path), attributes={"ome": {"version": version, **stated}})
    return zarr.create_group(str(path), zarr_format=2, attributes=stated)


def plate(path, images, version="0.4"):
    """`images` are yx, by paths such as A/1/0."""
    wells = sorted({key.rpartition("/")[0] for key in images})
    rows, columns = (sorted({well.split("/")[i] for well in wells}) for i in (0, 1))
    stated = {
        "rows": [{"name": name} for name in rows],
        "columns": [{"name": name} for name in columns],
        "wells": [{"path": well} for well in wells],
    }
    ome_group(path, version, plate=stated)
    for well in wells:
        fields = [{"path": key[len(well) + 1 :]} for key in images if key.startswith(well)]
        ome_group(f"{path}/{well}", version, well={"images": fields})
    for key, values in images.items():
        ome_zarr(f"{path}/{key}", values, "yx", version, levels=2)
    return path


def ome_attributes(path):
    stated = zarr.open_group(str(path), mode="r").attrs.asdict()
    return json.loads(json.dumps(stated.get("ome", stated)))


def validated(path, kind="Image"):
    """By ome-zarr-models, which raises at anything off the specification."""
    pytest.importorskip("ome_zarr_models")
    from ome_zarr_models import v04, v05

    group = zarr.open_group(str(path), mode="r")
    return getattr(v05 if group.metadata.zarr_format == 3 else v04, kind).from_zarr(group)


def levels(path):
    """By ngff-zarr: each with data, dims, scale and translation."""
    ngff_zarr = pytest.importorskip("ngff_zarr")
    return ngff_zarr.from_ngff_zarr(str(path)).images


def geotiff(path, bands, mask=None, crs="EPSG:32610", pixel=(20.0, 10.0), describe=None, **profile):
    rasterio = pytest.importorskip("rasterio")
    profile.setdefault("transform", rasterio.Affine(pixel[1], 0, 5e5, 0, -pixel[0], 4e6))
    count, height, width = bands.shape
    sizes = {"count": count, "height": height, "width": width, "dtype": bands.dtype}
    with rasterio.open(path, "w", "GTiff", crs=crs, **sizes, **profile) as file:
        if describe:
            describe(file)
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)
    return path


def nodata_beside(path, value):
    """Adds to its .aux.xml, where GDAL puts the value of a file that it may not change."""
    tree = ElementTree.parse(aux := f"{path}.aux.xml")
    listed = {each.get("band"): each for each in tree.iterfind("PAMRasterBand")}
    for number in map(str, range(1, len(by_gdal(path)[0]) + 1)):
        if (band := listed.get(number)) is None:
            band = ElementTree.SubElement(tree.getroot(), "PAMRasterBand", band=number)
        exact = struct.pack("<d", value).hex().upper()
        ElementTree.SubElement(band, "NoDataValue", le_hex_equiv=exact).text = f"{value:.14E}"
    tree.write(aux, "utf-8")


def by_gdal(path):
    """The bands, which pixels are valid, and all that an analyst would miss."""
    rasterio = pytest.importorskip("rasterio")
    with warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
        names = "crs transform scales offsets colorinterp descriptions units".split()
        stated = {name: getattr(file, name) for name in names} | {"nodata": repr(file.nodata)}
        return file.read(), file.read_masks() != 0, stated
