"""Zarr in and Zarr out: layouts, and everything that an output must not harm."""

import json

import dask.array as da
import generate
import numcodecs
import numpy as np
import pytest
import zarr
from generate import load, snapshot, store
from reference import assert_right, assert_same_bits
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, TransposeCodec

import pipeline as pl

BLUR = [{"gaussian": {"sigma": 1}}]
IMAGE = generate.image((21, 34), "uint16")

LAYOUTS = {
    "v2": {"zarr_format": 2, "compressors": numcodecs.Blosc("zstd", 7)},
    "v2 nested, Fortran order": {
        "zarr_format": 2,
        "order": "F",
        "chunk_key_encoding": {"name": "v2", "separator": "/"},
    },
    "v2 raw, no fill": {"zarr_format": 2, "compressors": None, "fill_value": None},
    "v2 delta": {"zarr_format": 2, "filters": [numcodecs.Delta("<u2")]},
    "v3": {"fill_value": 9},
    "v3 transposed": {"filters": [TransposeCodec(order=(1, 0))], "compressors": BloscCodec()},
    "v3 sharded": {"shards": (16, 16), "compressors": [GzipCodec(level=2), Crc32cCodec()]},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_output_has_the_inputs_layout(device, layout, tmp_path):
    source = store(tmp_path / "in.zarr", IMAGE, chunks=(8, 4), attributes={"by": "µ"}, **layout)
    pl.open(source).gaussian(1).save(tmp_path / "out.zarr", device=device, tile=8)
    before, after = (zarr.open_array(tmp_path / name, mode="r") for name in ("in.zarr", "out.zarr"))
    assert_right(after[...], IMAGE, BLUR, "yx")
    for name in ("chunks", "shards", "dtype", "fill_value"):
        assert getattr(after, name) == getattr(before, name)
    gains_checksum = before.metadata.zarr_format == 3 and Crc32cCodec() not in before.compressors
    assert after.compressors == (*before.compressors, *[Crc32cCodec()] * gains_checksum)
    assert after.metadata.zarr_format == before.metadata.zarr_format
    assert after.attrs["by"] == "µ"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.zarr", "out.zarr"]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("codec", ["zstd:9", "blosc-lz4", "blosc-zstd:2", "gzip", "none"])
def test_the_layout_can_be_chosen(version, codec, tmp_path):
    image = pl.open(store(tmp_path / "in.zarr", IMAGE, zarr_format=version))
    image.save(tmp_path / "out.zarr", dtype="float32", chunks=(5, 7), codec=codec)
    result = zarr.open_array(tmp_path / "out.zarr", mode="r")
    assert result.chunks == (5, 7)
    assert_same_bits(result[...], IMAGE.astype("float32"))
    assert all(
        word in str(result.compressors).lower() for word in codec.replace(":", "-").split("-")
    ) or (codec == "none" and result.compressors == (Crc32cCodec(),) * (version == 3))


def test_shards_can_be_added_and_removed(tmp_path):
    image = pl.open(store(tmp_path / "in.zarr", IMAGE, chunks=(4, 4), zarr_format=2))
    image.save(tmp_path / "a.zarr", shards=(8, 16))
    pl.open(tmp_path / "a.zarr").save(tmp_path / "b.zarr", shards="none")
    a, b = (zarr.open_array(tmp_path / name, mode="r") for name in ("a.zarr", "b.zarr"))
    assert (a.metadata.zarr_format, a.shards, b.shards, b.chunks) == (3, (8, 16), None, (4, 4))
    assert_same_bits(b[...], IMAGE)


@pytest.mark.parametrize("version", [2, 3])
def test_axes_survive_saving(version, tmp_path):
    source = store(tmp_path / "in.zarr", generate.image((5, 6, 7)), zarr_format=version)
    pl.open(source, axes="cyx").save(tmp_path / "out.zarr")
    assert pl.open(tmp_path / "out.zarr").axes == "cyx"


def test_a_pyramid_level_takes_its_axes_from_the_group(tmp_path):
    axes = [{"name": letter} for letter in "cyx"]
    pyramid = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}]}
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=2, attributes=pyramid)
    group.create_array("0", data=generate.image((2, 6, 7)))
    assert pl.open(tmp_path / "a.zarr/0").axes == pl.open(group["0"]).axes == "cyx"


def test_a_fill_value_that_the_new_dtype_cannot_hold(tmp_path):
    source = store(tmp_path / "in.zarr", np.array([np.nan, np.nan, 1, 2]), fill_value=np.nan)
    report = pl.open(source).save(tmp_path / "out.zarr", dtype="uint8")
    assert (load(tmp_path / "out.zarr").tolist(), report.nans) == ([0, 0, 1, 2], 2)


def test_big_endian_and_in_memory_stores():
    array = zarr.create_array({}, data=IMAGE.astype(">u2"), chunks=(8, 8), zarr_format=2)
    assert_right(pl.open(array).gaussian(1).compute(tile=8), IMAGE, BLUR, "yx")


def test_progress_counts_every_pixel_once(tmp_path):
    calls = []
    report = pl.open(IMAGE).save(
        tmp_path / "a.zarr", chunks=10, tile=10, progress=lambda *a: calls.append(a)
    )
    assert len(calls) == report.tiles + 1 == 13
    assert (calls[0], calls[-1]) == ((0, IMAGE.size), (IMAGE.size, IMAGE.size))


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "data.zarr" / "in.zarr", IMAGE)


@pytest.mark.parametrize(
    "output",
    ["data.zarr/in.zarr", "data.zarr", "data.zarr/in.zarr/x.zarr", "link.zarr", "link.zarr/x.zarr"],
)
@pytest.mark.parametrize(
    "opener",
    [
        str,
        zarr.open_array,
        da.from_zarr,
        lambda path: da.from_zarr(path, inline_array=True) + 1,
        lambda path: pl.open(path).uniform(3).to_dask(),
    ],
)
def test_the_input_cannot_be_overwritten(source, output, opener, tmp_path):
    (tmp_path / "link.zarr").symlink_to(source)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="the input"):
        pl.open(opener(str(source))).gaussian(1).save(tmp_path / output, overwrite=True)
    assert snapshot(tmp_path) == before


def a_folder(path):
    path.mkdir()
    (path / "thesis.tex").write_text("years of work")


def an_array_with_notes(path):
    store(path, IMAGE)
    (path / "c" / "notes.txt").write_text("keep")


def an_array_with_dated_files(path):
    store(path, IMAGE)
    (path / "2024").mkdir()
    (path / "2024" / "05").write_text("keep")


def numbered_files(path):
    path.mkdir()
    (path / "0.1").write_text("not a chunk")


@pytest.mark.parametrize(
    "make",
    [
        a_folder,
        an_array_with_notes,
        an_array_with_dated_files,
        numbered_files,
        zarr.create_group,
        lambda p: p.touch(),
    ],
)
def test_only_an_array_can_be_overwritten(source, make, tmp_path):
    make(tmp_path / "out.zarr")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="Will not overwrite"):
        pl.open(source).save(tmp_path / "out.zarr", overwrite=True)
    assert snapshot(tmp_path) == before


def test_overwriting_leaves_nothing_of_the_old_array(source, tmp_path):
    output = store(tmp_path / "out.zarr", np.ones((50, 50)), zarr_format=2)
    with pytest.raises(FileExistsError, match="overwrite"):
        pl.open(source).save(output)
    pl.open(source).save(output, overwrite=True)
    assert_same_bits(load(output), IMAGE)
    assert sorted(path.name for path in output.iterdir()) == ["c", "zarr.json"]


def test_a_failed_job_keeps_the_old_output(source, tmp_path):
    output = store(tmp_path / "out.zarr", np.ones((5, 5)))
    (source / "c/1/1").write_bytes(b"damaged")
    before = snapshot(output)
    with pytest.raises(OSError, match=r"Cannot read .*in.zarr/c/1/1"):
        pl.open(source).save(output, overwrite=True, tile=1)
    assert snapshot(output) == before


def test_the_output_does_not_exist_until_it_is_whole(source, tmp_path):
    output, seen = tmp_path / "new folder" / "é.zarr", []
    pl.open(source).save(output, tile=1, progress=lambda *_: seen.append(output.exists()))
    assert len(seen) > 2 and not any(seen)
    assert_same_bits(load(output), IMAGE)


def test_a_folder_that_appears_during_the_job_is_kept_and_so_is_the_result(source, tmp_path):
    output = tmp_path / "out.zarr"
    with pytest.raises(OSError, match="finished result is in"):
        pl.open(source).save(output, progress=lambda done, _: done or a_folder(output))
    assert (output / "thesis.tex").exists()
    assert_same_bits(load(tmp_path / ".out.zarr.partial/array"), IMAGE)


def test_an_input_that_vanishes_is_an_error_and_not_zeros(source):
    image = pl.open(source)
    source.rename(source.with_name("gone"))
    with pytest.raises(OSError, match="Cannot read"):
        image.compute()


def test_damaged_metadata_is_refused(source):
    (source / "zarr.json").write_text(json.dumps({"zarr_format": 3, "node_type": "array"}))
    with pytest.raises(ValueError, match="Cannot open"):
        pl.open(source)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_arrays_written_by_other_libraries(samples, tmp_path):
    paths = [*samples.glob("zarrs/v[23]*/*.zarr"), *samples.glob("zarrita-js/v[23].zarr/[123]d.*")]
    done = 0
    for number, path in enumerate(sorted(paths)):
        try:
            image = pl.open(path, axes=None)
        except pl.PipelineError:
            continue  # not numbers, or a codec that is not installed
        image.uniform(2).save(tmp_path / f"{number}.zarr", device="cpu")
        steps = [{"uniform": {"size": 2}}]
        assert_right(load(tmp_path / f"{number}.zarr"), load(path), steps, image.axes)
        done += 1
    assert done >= 60


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("version", [2, 3])
def test_xarray_finds_holes_only_where_there_are_some(version, tmp_path):
    xr = pytest.importorskip("xarray")

    folder = tmp_path / "set.zarr"
    arrays = {name: ("x", np.array([0, 1, 9], kind)) for name, kind in (("f", "f4"), ("i", "u1"))}
    encoding = {"i": {"_FillValue": 9}}
    xr.Dataset(arrays).to_zarr(folder, zarr_format=version, consolidated=False, encoding=encoding)
    pl.open(folder / "f").save(folder / "f.zarr", dtype="uint8")
    pl.open(folder / "i").save(folder / "i.zarr", dtype="float32")
    assert "are 9 are holes" in str(pl.open(folder / "i").uniform(3).plan())
    reopened = xr.open_zarr(folder, consolidated=False)
    np.testing.assert_array_equal(reopened["f.zarr"], [0, 1, 9])
    np.testing.assert_array_equal(reopened["i.zarr"], [0, 1, np.nan])
    with pytest.raises(ValueError, match="inside the input"):
        pl.open(reopened["f"]).save(folder / "f" / "x.zarr")


def test_a_codec_that_is_tied_to_the_inputs_dtype_is_not_carried_over(tmp_path):
    values = np.arange(25.0).reshape(5, 5)
    layout = {"zarr_format": 2, "chunks": (5, 5), "compressors": numcodecs.Shuffle(8)}
    pl.open(store(tmp_path / "in.zarr", values, **layout)).save(tmp_path / "a.zarr", dtype="u1")
    assert_same_bits(load(tmp_path / "a.zarr"), values.astype("u1"))


def test_unknown_dimension_names_are_noted_and_kept(tmp_path):
    image = pl.open(store(tmp_path / "in.zarr", IMAGE, dimension_names=("across", "down")))
    assert "taken as yx" in str(image.plan())
    image.save(tmp_path / "a.zarr", chunks=30)
    result = zarr.open_array(tmp_path / "a.zarr")
    assert (result.metadata.dimension_names, result.chunks) == (("across", "down"), (21, 30))
