"""What every format shares: its entry, its message when a library is missing, and its manual."""

import importlib.util
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import generate
import pytest
import rasterio.shutil
import tifffile
from images import geotiff
from paths import ROOT
from reference import assert_same_bits

import pipeline as pl
from pipeline.formats.catalogue import FORMATS
from pipeline.formats.entry import Request
from pipeline.storage import locate
from pipeline.storage.output import SUFFIXES

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
OPTIONAL = [each for each in FORMATS if each.extra]
BANDS = generate.image((2, 40, 50), "uint16")


@pytest.mark.parametrize("entry", OPTIONAL, ids=lambda entry: entry.name)
def test_a_missing_library_gets_the_command_that_installs_it(entry, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=re.escape(f"pip install 'halo-pipeline[{entry.extra}]'")):
        entry.open(Request(locate("in.file")))
    packages = {re.match(r"\w+", each)[0] for each in EXTRAS[entry.extra]}
    assert set(entry.modules) <= packages
    assert entry.extra in re.findall(r"\w+", EXTRAS["all"][0])


def test_an_unknown_file_gets_the_list_of_what_is_read(cli):
    Path("notes").mkdir()
    Path("notes/a.oib").write_bytes(b"\xd0\xcf\x11\xe0" * 999)
    for name in ("notes/a.oib", "notes"):
        status, _, error = cli("info", name)
        assert status == 2 and all(each.name in " ".join(error.split()) for each in FORMATS)


def test_each_kind_of_output_has_one_writer():
    assert sorted(kind for each in FORMATS for kind in each.writers) == sorted({*SUFFIXES.values()})


def test_the_manual_has_a_row_for_each_format_with_its_extra():
    rows = (ROOT / "docs/formats.md").read_text().partition("\n## ")[0].splitlines()
    for entry in FORMATS:
        own = [row for row in rows if row.startswith("|") and f"`{entry.suffixes[0]}`" in row]
        assert any(not entry.extra or f"| `{entry.extra}` |" in row for row in own), entry.name


def test_a_plain_tiff_imports_no_other_formats_library():
    tifffile.imwrite("in.tif", BANDS[0])
    script = "import sys, pipeline as pl; pl.open('in.tif').save('out.tif'); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    libraries = {"rasterio", "pyproj", *(name for each in FORMATS for name in each.modules)}
    assert libraries & set(result.stdout.decode().split()) <= {"scipy", "xarray"}  # Numba, Dask


@pytest.mark.slow
def test_workers_open_the_files_anew(client, tmp_path):
    first = geotiff(tmp_path / "first.tif", BANDS, nodata=7, interleave="band")
    rasterio.shutil.copy(first, "in.vrt", "VRT")
    rasterio.shutil.copy(first, "in.jp2", "JP2OpenJPEG", reversible=True, quality=100)
    for band in BANDS:
        tifffile.imwrite("frames.tif", band, append=True, compression="zlib")
    for name in ("in.vrt", "in.jp2", "frames.tif"):
        assert_same_bits(pl.open(tmp_path / name).compute(tile=32), BANDS)
    image = pl.open(tmp_path / "in.vrt")
    first.write_bytes(first.read_bytes()[:3000])
    with pytest.raises(OSError, match=r"Cannot read .*in\.vrt"):
        image.compute(tile=32)
