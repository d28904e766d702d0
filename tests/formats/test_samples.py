"""Public files that other software wrote. These skip without them."""

import json
import zipfile

import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from generate import load
from images import by_gdal, levels, ome_attributes, validated
from reference import assert_right, assert_same_bits

import pipeline as pl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BLUR = [{"gaussian": {"sigma": 1}}]


@pytest.mark.slow
def test_a_confocal_volume_keeps_its_channels_apart_and_clips_at_zero(samples, device, tmp_path):
    source, out = samples / "idr-6001240/6001240_labels_v0.5.zarr", tmp_path / "out.ome.zarr"
    report = pl.open(source).subtract_background("40um").save(out, device=device)
    sigma = [40 / size for size in (0.5002025531914894, 1.4415926138560835, 1.4415926138560835)]
    steps = [{"subtract_background": {"sigma": sigma}}]
    assert_right(np.asarray(levels(out)[0].data), load(source / "2"), steps, "czyx")
    assert report.clipped > 0 and validated(out)
    for channel, pixels in zip(
        ome_attributes(out)["omero"]["channels"], load(out / "0"), strict=True
    ):
        assert channel["window"] == {"min": 0, "start": 0, "end": pixels.max(), "max": 65535}
    assert_same_bits(load(out / "labels/0/3"), load(source / "labels/0/3"))


def test_a_hyperstack_has_its_axes_and_calibration(cli, samples):
    figures = json.loads(cli("info", samples / "imagej/xyzc_16bit__dna_conf_wf.tif", "--json")[1])
    assert figures["axes"] == "zcyx" and figures["units"][0] == "micrometer"
    assert [size and round(size, 3) for size in figures["spacing"]] == [0.499, None, 0.512, 0.512]


@pytest.mark.slow
def test_every_geotiff(samples, device, tmp_path):
    pytest.importorskip("rasterio")
    paths = sorted(samples.glob("geotiff-*/*.tif"))
    assert len(paths) == 13
    for path in paths:
        bands, valid, stated = by_gdal(path)
        kinds, out = [kind.name for kind in stated["colorinterp"]], tmp_path / path.name
        if "palette" in kinds:
            pl.open(path).maximum(3).save(out, device=device)
            result, _, after = by_gdal(out)
            part = np.s_[:, :900, :1200]
            assert after == stated
            expected = pl.apply(bands[part], "maximum:size=3", nodata=0)
            assert_same_bits(result[part][:, :-1, :-1], expected[:, :-1, :-1])
            continue
        pl.open(path).gaussian(1).save(out, device=device)
        result, still_valid, after = by_gdal(out)
        assert after == stated, path
        np.testing.assert_array_equal(still_valid, valid & (bands == bands))
        valid = still_valid
        colours = [number for number, kind in enumerate(kinds) if kind != "alpha"]
        if tifffile.TiffFile(path).pages[0].compression == 7:  # decoders of JPEG differ a little
            bands = np.moveaxis(tifffile.imread(path), -1, 0)
        mark = None if stated["nodata"] == "None" else bands.dtype.type(float(stated["nodata"]))
        blur, others = [{"gaussian": {"sigma": 1}}], np.s_[len(colours) :]
        assert_right(result[colours], bands[colours], blur, "cyx", valid[colours], mark)
        assert_same_bits(result[others], bands[others])
    assert (~by_gdal(tmp_path / "float_raster_with_nodata.tif")[1]).sum() == 58


def test_every_imagej_file_and_picture(samples, tmp_path):
    pytest.importorskip("imagecodecs")
    paths = [*samples.glob("imagej/*.tif"), *samples.glob("*/*.png"), *samples.glob("*/*.jpg")]
    assert len(paths) == 8
    for path in paths:
        read = tifffile.imread if path.suffix == ".tif" else lambda p: np.asarray(PIL.Image.open(p))
        image, out = pl.open(path), tmp_path / path.name.replace(".jpg", ".png")
        image.gaussian(1).save(out)
        chosen = {"channels": [0, 1, 2]} if image.shape[-1] == 4 else {}
        assert_right(read(out), read(path), [{"gaussian": {"sigma": 1} | chosen}], image.axes)


def test_a_plate_a_converted_image_and_an_xarray_store(samples, tmp_path):
    xr = pytest.importorskip("xarray")
    source, out = samples / "fractal-plate/plate_ones.zarr", tmp_path / "plate.ome.zarr"
    assert pl.open(source).gaussian(1).save(out).dropped == () and validated(out, "HCS")
    assert_right(load(out / "B/03/0/0"), load(source / "B/03/0/0"), BLUR, "czyx")
    assert load(out / "B/03/0/tables/FOV_ROI_table/X").shape == (12, 8)

    (source,), out = samples.glob("bf2raw-nuclei/*.zarr"), tmp_path / "nuclei.ome.zarr"
    pl.open(source).gaussian("0.166053183181403um").save(out)
    assert validated(out) and [each.data.shape[-1] for each in levels(out)] == [682, 341, 170]
    assert_right(load(out / "0"), load(source / "0"), BLUR, "tczyx")
    assert (out / "OME/METADATA.ome.xml").read_bytes() == (
        source / "OME/METADATA.ome.xml"
    ).read_bytes()

    source, out = samples / "xarray-geo/dataset_3d.zarr", tmp_path / "grid.zarr"
    pl.open(source).gaussian(1).save(out)
    before, after = xr.open_zarr(source).dataset, xr.open_zarr(out).dataset
    xr.testing.assert_identical(after.copy(data=before.data), before)
    assert_right(after.values, before.values, BLUR, "tyx", before.notnull().values, np.nan)


@pytest.mark.slow
def test_every_zarr_array_is_filtered_or_refused_in_one_line(samples, tmp_path):
    def arrays(names):
        return sorted({n.rpartition("/")[0] for n in names if n.endswith((".zarray", "zarr.json"))})

    stores = {}
    for folder in (samples / name for name in ("zarrs", "zarrita-js", "z5py-v2")):
        for key in arrays(str(path) for path in folder.rglob("*")):
            stores[key] = lambda key=key: zarr.open_array(key, mode="r")
        for path in folder.glob("*.zip"):
            archive = zarr.storage.ZipStore(path)
            for key in arrays(zipfile.ZipFile(path).namelist()):
                if "__MACOSX" not in key:
                    stores[f"{path}/{key}"] = lambda a=archive, k=key: zarr.open_array(
                        a, path=k, mode="r"
                    )
    done = 0
    for name, by_zarr in stores.items():
        try:
            values = by_zarr()[...]
        except Exception:
            values = None
        try:
            image = pl.open(name)
            result = image.uniform(2).compute(device="cpu")
        except pl.PipelineError as error:
            assert "\n" not in str(error)
            assert (
                values is None or np.asarray(values).dtype.kind not in "iuf" or not values.ndim
            ), error
            continue
        if values is not None:
            assert_right(result, values, [{"uniform": {"size": 2}}], image.axes)
            done += 1
    assert done > 170


def test_a_confocal_volume_loses_no_channel_object_or_label(samples, device):
    source = samples / "idr-6001240/6001240_labels_v0.5.zarr"
    image, pixels = pl.open(source), pl.open(source).compute(device="cpu")
    mask = image.threshold(300, channels="Dapi").compute(device=device)
    np.testing.assert_array_equal(mask, [pixels[0], pixels[1] > 300])
    with pytest.raises(ValueError, match=r"single pixel.*um along x"):
        image.white_tophat(size="2um", along="yx")
    with pytest.raises(ValueError, match="labels"):
        pl.open(source / "labels/0").linear(0.5)
