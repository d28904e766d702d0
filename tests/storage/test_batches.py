"""Many chunks at a time: the C libraries against numcodecs, shards' indices, and small files."""

import errno
import os

import generate
import numcodecs
import numpy as np
import pytest
import zarr
from chunk_cases import blosc, chunk_files, textured
from generate import load, store

import pipeline as pl
from pipeline.core.geometry import slices, whole
from pipeline.graph import origin
from pipeline.internals import c_libraries
from pipeline.storage import Disk, Writer, buckets, cpu_codecs, finding, many_files
from pipeline.storage.batches import Encoded, new_bytes
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.listing import Listing
from pipeline.storage.rows import to_rows
from pipeline.storage.writer import PERMIT
from pipeline.storage.zarr_reader import ZarrReader

on_linux = pytest.mark.skipif(not many_files._libc(), reason="needs Linux and glibc")
CONFIGS = [
    blosc(),
    blosc("zstd", 1, 2),
    blosc("zlib", 3, -1, 512),
    {"id": "zstd", "level": 3, "checksum": True},
    {"id": "gzip", "level": 1},
    {"id": "zlib", "level": -1},
]


def reader_of(place):
    return origin(pl.open(place)._node).reader


@on_linux
@pytest.mark.parametrize(
    "name", ["blosc_compress_ctx", "ZSTD_compress2", "libdeflate_gzip_compress", "crc32c_value"]
)
def test_the_installed_packages_export_their_c_libraries(name):
    assert c_libraries.function(name)


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_the_c_libraries_and_numcodecs_read_each_other(config):
    pixels, other = textured((5, 3000)), numcodecs.get_codec(config)
    pixels[1] = generate.image(3000, "uint16")
    files, wanted = chunk_files((3000,), "uint16", config), np.arange(5) != 3
    codec = cpu_codecs.for_cpu(files.codecs, files.chunks, files.dtype)
    encoded = codec.encode(pixels.view(np.uint8), wanted)
    assert (encoded.present == wanted).all()
    for number in np.flatnonzero(wanted):
        assert bytes(other.decode(encoded.chunk(number))) == pixels[number].tobytes()

    chunks, rows = [other.encode(each) for each in pixels], np.zeros_like(pixels)
    chunks[2:] = chunks[2][:-5], None, other.encode(pixels[4, :-8])
    done = codec.decode(Encoded.of(chunks, new_bytes), rows.view(np.uint8))
    assert done.tolist() == [True, True, False, False, False] and (rows[:2] == pixels[:2]).all()


@pytest.mark.parametrize("codec", ["blosc-lz4", "zstd", "gzip", "none"])
def test_a_job_needs_neither_the_c_libraries_nor_linux(codec, out, tmp_path, monkeypatch):
    monkeypatch.setattr(c_libraries, "function", lambda name: 0)
    monkeypatch.setattr(many_files, "_libc", lambda: None)
    values = textured((40, 50))
    pl.open(values).save(tmp_path / "in.zarr", chunks=8, codec=codec)
    pl.open(tmp_path / "in.zarr").save(out, shards=16)
    assert (load(out) == values).all() and (pl.open(out).compute() == values).all()


def test_a_task_reads_a_shards_index_once_and_joins_its_ranges(tmp_path, monkeypatch):
    values, indices, ranges = textured((64, 64)), [], []
    pl.open(values).save(tmp_path / "in.zarr", chunks=4, shards=64)
    read_index, read_ranges = ChunkFiles.read_index, many_files.read_ranges
    monkeypatch.setattr(ChunkFiles, "read_index", lambda *a: indices.append(1) or read_index(*a))
    monkeypatch.setattr(
        many_files, "read_ranges", lambda *a: ranges.append(a[1]) or read_ranges(*a)
    )
    reader, found = ZarrReader(zarr.open_array(tmp_path / "in.zarr")).for_task(), values * 0
    for rows in (range(32), range(32, 64)):
        assert reader.read((rows, range(64)), found[rows.start : rows.stop]) == 128
    assert (found == values).all() and len(indices) == 1 and list(map(len, ranges)) == [1, 1]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_shard_that_is_written_again_in_another_order_is_read_right(is_remote, out, request):
    """Dask may run a finished task again while a later pass reads its files."""
    place = f"{request.getfixturevalue('bucket')}/out.zarr" if is_remote else out
    values = np.arange(64 * 64, dtype="uint16").reshape(64, 64)
    pl.open(values).save(place, chunks=16, shards=64, codec="none")
    reader, found = reader_of(place).for_task(), values * 0
    reader.read((range(32), range(64)), found[:32])
    files, halves = reader.files, [(range(32, 64), range(64)), (range(32), range(64))]
    files.folder.write(PERMIT, b"1")
    with Writer(files, files.folder).tile() as tile:
        for box in halves:
            rows = to_rows(files, box, values[slices(box)])
            tile.put(box, tile.encode(rows, np.ones(len(rows), bool)))
    reader.read(halves[0], found[32:])
    assert (found == values).all()


def test_a_thin_crop_of_a_remote_shard_downloads_little_else(bucket, monkeypatch):
    values, lengths, read = generate.image((64, 1024), "uint16"), [], buckets._Object.read
    pl.open(values).save(f"{bucket}/in.zarr", chunks=16, shards=(64, 1024), codec="none")
    reader, found = reader_of(f"{bucket}/in.zarr"), values[:, :16] * 0
    monkeypatch.setattr(buckets._Object, "read", lambda *a: lengths.append(a[2]) or read(*a))
    reader.read((range(64), range(16)), found)
    assert (found == values[:, :16]).all() and found.nbytes < sum(lengths[1:]) < 2 * found.nbytes


@pytest.mark.parametrize("fault", ["damaged", "folder", "dangling link"])
def test_one_bad_file_among_many_is_named(fault, tmp_path):
    source = store(tmp_path / "in.zarr", textured((64, 64)), chunks=(4, 4))
    (file := tmp_path / "in.zarr/c/7/9").unlink()
    make = {
        "damaged": lambda: file.write_bytes(b"x" * 30),
        "folder": file.mkdir,
        "dangling link": lambda: file.symlink_to("nowhere"),
    }
    make[fault]()
    with pytest.raises(pl.errors.ReadError, match="c/7/9"):
        ZarrReader(zarr.open_array(source)).read(whole((64, 64)), np.empty((64, 64), "uint16"))


@pytest.fixture
def put(tmp_path):
    """Write files that hold their own keys, and return whether that was done at once."""
    for name in ("array", "scratch"):
        (tmp_path / name).mkdir()

    def put(*keys):
        encoded = Encoded.of([None, *(key.encode() for key in keys)], new_bytes)
        folders, scratch = many_files.folders(keys), Disk(tmp_path / "scratch")
        return Disk(tmp_path / "array").put_many(keys, folders, encoded, scratch)

    return put


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


@on_linux
def test_batches_share_folders_and_replace_files(put, tmp_path):
    first, second = ["c/0/0", "c/0/1", "c/1/0/0", "0.0"], ["c/0/1", "c/0/2", "c/2/0", "0.1"]
    assert put(*first)
    (tmp_path / "array/c/0/1").write_text("old")
    assert put(*second)
    assert contents(tmp_path / "array") == {key: key for key in first + second}
    assert not list((tmp_path / "scratch").iterdir())


@on_linux
def test_no_file_appears_unless_it_is_synced_and_the_job_still_runs(put, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(many_files, "_sync", lambda files, *_: np.full(len(files), errno.EIO))
        assert not put("c/0/0", "c/0/1")
        with pytest.raises(OSError, match="Input/output"):
            many_files.sync_folders(str(tmp_path), ["array"])
    (tmp_path / "scratch").rmdir()  # which also shows that it was left empty
    assert not put("c/0/0", "c/0/1")
    assert not contents(tmp_path / "array")


@on_linux
def test_every_file_and_folder_of_a_job_is_synced(out, monkeypatch):
    synced = set()

    def note(descriptor):
        synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", note)
    monkeypatch.setattr(
        many_files, "_sync", lambda files, *_: np.array([note(f) or 0 for f in files])
    )
    pl.open(textured((80, 80))).save(out, chunks=4)
    every = list(out.rglob("*"))
    assert len(every) > 420 and {path.stat().st_ino for path in every} <= synced


@on_linux
@pytest.mark.parametrize("separator", "/.")
def test_asking_for_files_by_name_lists_the_same_as_a_walk(separator, tmp_path, monkeypatch):
    """Records and journals hold the digests of a listing."""
    source, keys = tmp_path / "in.zarr", {"name": "default", "separator": separator}
    array = zarr.create_array(
        source, data=textured((30, 40)), chunks=(4, 4), chunk_key_encoding=keys
    )
    path = lambda name: source / name.replace("/", separator)  # noqa: E731
    for name in ("c/1/01", "c/8/0", "c/1/2.tmp", "c/1/" + "9" * 30, "0"):
        path(name).parent.mkdir(exist_ok=True)
        path(name).write_text("not a chunk")
    for number in range(4):
        path(f"c/0/{number}").unlink()
    os.utime(path("c/2/2"), (-3600, -3600))
    path("c/0/1").mkdir()
    path("c/0/2").symlink_to("nowhere")
    path("c/0/3").symlink_to(path("c/0/4"))
    files = ZarrReader(array).files
    monkeypatch.setattr(finding, "_TABLE_ROWS", 3)

    def facts():
        found = Listing.of(files, stamped=True)
        digests = found.digest, found.as_format_1().digest
        return found.numbers.tolist(), digests, found.newest.modified

    with monkeypatch.context() as patch:
        patch.delattr(Disk, "walk")
        by_name = facts()
    monkeypatch.setattr(many_files, "_libc", lambda: None)
    assert by_name == facts() and by_name[0] == list(range(3, 80))


def test_a_huge_sparse_array_is_listed_by_its_few_files(tmp_path):
    array = zarr.create_array(tmp_path / "in.zarr", shape=(2**24,) * 2, chunks=(4, 4), dtype="u1")
    array[5, 9] = 1
    assert Listing.of(ZarrReader(array).files, stamped=False).numbers.tolist() == [2**22 + 2]


@on_linux
def test_a_listing_names_a_file_that_it_cannot_look_at(tmp_path):
    source = store(tmp_path / "in.zarr", textured((400, 40)), chunks=(4, 4))
    (loop := tmp_path / "in.zarr/c/7/3").unlink()
    loop.symlink_to(loop)
    with pytest.raises(OSError, match="c/7/3"):
        Listing.of(ZarrReader(zarr.open_array(source)).files, stamped=False)
