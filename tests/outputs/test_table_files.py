"""Tables are joined without losing a digit, and written whole, safely and with names as text."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from generate import snapshot, store

import pipeline as pl
from pipeline.execution.planning import RunOptions
from pipeline.formats import tables
from pipeline.outputs.joined_tables import joined
from pipeline.outputs.table_files import TableFile
from pipeline.storage import locate

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

IDS = np.array([1, 2**53 + 1, 2**64 - 1], "uint64")
TABLE = pd.DataFrame({"label": IDS, "mean": [0.1, np.nan, 1 / 3], "unit": "um"})
MARKED = "=1+1", "+a", "-a", "@a", " =a", "'a", "001", "1E5", "3-4", "1/2", "1.10", "12:30", "5%"
MARKED += "SEPT2", "1-Mar", "TRUE", "#N/A", "NA", "None", "123456789012", "2024-01-01T10:00"
PLAIN = "0", "488", "B03", "E05", "B/03/0", "Dapi", "May", "marker1", "1a2", 'a,"b"', "核 é"


def read(path):
    return pd.read_csv(path) if path.endswith(".csv") else pd.read_parquet(path)


def write(table, path):
    TableFile(locate(path)).write(table)
    return path


@pytest.mark.parametrize("name", ["a.csv", "new/folder/a.parquet"])
def test_every_digit_comes_back_from_many_batches(name, monkeypatch):
    monkeypatch.setattr(tables, "_CSV_ROWS", 2)
    monkeypatch.setattr(tables, "_PARQUET_ROWS", 2)
    table = pd.concat([TABLE] * 33, ignore_index=True).assign(row=range(99))
    pd.testing.assert_frame_equal(read(write(table, name)), table, check_exact=True)
    assert [each.name for each in Path(name).parent.iterdir()] == [Path(name).name]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_table_without_rows_keeps_its_columns(name):
    assert list(read(write(TABLE[:0], name))) == list(TABLE)


def test_names_stay_text_in_csv_and_exact_in_parquet():
    names = [*MARKED, *PLAIN, "\t=a", "a\r\n=b\x1b", None]
    table = pd.DataFrame({"image": names, "=mean": -1.5})
    text = Path(write(table, "a.csv")).read_text(encoding="utf-8")
    header, *rows = csv.reader(io.StringIO(text.removeprefix("\ufeff")))
    expected = [*(f"'{name}" for name in MARKED), *PLAIN, r"'\t=a", r"a\r\n=b\x1b", ""]
    assert text.startswith("\ufeff") and header == ["image", "'=mean"]
    assert rows == [[name, "-1.5"] for name in expected]
    assert read("a.csv").image[:-1].tolist() == expected[:-1]
    pd.testing.assert_frame_equal(read(write(table, "a.parquet")), table)
    assert Path(write(TABLE, "ascii.csv")).read_bytes().startswith(b'"label"')


def test_stats_marks_names_in_the_same_way(cli):
    pl.stack([np.eye(4)] * 3, labels=["=a", "3-4", "Dapi"]).save("in.ome.zarr")
    out = cli("stats", "in.ome.zarr", "--format", "csv")[1]
    assert pd.read_csv(io.StringIO(out)).channel.tolist() == ["'=a", "'3-4", "Dapi"]


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    write(TABLE, "a.csv")
    before = snapshot(Path())
    with pytest.raises(KeyboardInterrupt), TableFile(locate("a.csv")).writing(TABLE[:1]):
        raise KeyboardInterrupt
    assert snapshot(Path()) == before


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("a.xlsx", "must end in .csv or .parquet"),
        ("in.zarr/a.csv", "is inside the image"),
        ("link/a.csv", "is inside the image"),
        ("folder.csv", "it is not a file"),
        ("picture.csv", "not a CSV file"),
        ("text.parquet", "not a Parquet file"),
        ("locked.csv", "read-only"),
        ("text.parquet/a.csv", "not a folder"),
        ("http://127.0.0.1:9/a.csv", "can only be read"),
    ],
)
def test_even_overwrite_does_not_allow(name, says):
    store(Path("in.zarr"), np.eye(3))
    Path("link").symlink_to("in.zarr")
    Path("folder.csv").mkdir()
    Path("picture.csv").write_bytes(b"II*\0")
    Path("text.parquet").write_text("a,b\n")
    Path("locked.csv").touch(0o444)
    with pytest.raises(pl.PipelineError, match=says):
        TableFile(locate(name)).check([locate("in.zarr")], overwrite=True)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_table_in_a_bucket_is_replaced_only_with_overwrite(s3, bucket, name):
    file = TableFile(locate(url := f"{bucket}/tables/{name}"))
    file.check([], overwrite=False)
    file.probe()
    file.write(TABLE)
    assert s3.find(bucket) == [url.removeprefix("s3://")]
    s3.get_file(url, name)
    pd.testing.assert_frame_equal(read(name), TABLE)
    file.check([], overwrite=True)
    with pytest.raises(FileExistsError, match="--overwrite"):
        file.check([], overwrite=False)


def test_joining_gives_every_column_and_keeps_integers_exact():
    flat = pd.DataFrame({"channel": 0, "label": IDS, "x": 0.5, "max": IDS, "unit": "px"})
    deep = pd.DataFrame({"t": [4], "channel": "Dapi", "label": 7, "z": 1.5, "x": 2.5, "unit": "um"})
    names = [{"image": "flat"}, {"image": "empty"}, {"well": "B03", "image": "deep"}]
    table = joined([flat, flat[:0], deep], names, RunOptions())
    assert list(table) == ["well", "image", "t", "channel", "label", "z", "x", "max", "unit"]
    assert table.label.tolist() == [*IDS.tolist(), 7] and table.channel.tolist()[2:] == [
        "0",
        "Dapi",
    ]
    assert table.groupby("image", observed=False).size().tolist() == [3, 0, 1]
    assert Path(write(table, "a.csv")).read_text().splitlines()[3:] == [
        f',"flat",,"0",{2**64 - 1},,0.5,{2**64 - 1},"px"',
        '"B03","deep",4,"Dapi",7,1.5,2.5,,"um"',
    ]
    pd.testing.assert_frame_equal(read(write(table, "a.parquet"))[["max"]], table[["max"]])


def test_joining_stops_as_soon_as_the_table_cannot_fit():
    parts = iter([pd.DataFrame({"label": range(1000)})] * 10)
    with pytest.raises(MemoryError, match=r"4,000 rows after 4 of 10 .* 320 kB.* 100 kB"):
        joined(parts, [{"image": str(n)} for n in range(10)], RunOptions(memory="100kB"))
    assert len(list(parts)) == 6
