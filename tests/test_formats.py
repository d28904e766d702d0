"""What a release has stored stays usable. Never change a folder in formats/: add one."""

import os
import shutil
from pathlib import Path

import pytest
import tifffile
from conftest import ROOT
from generate import load
from reference import assert_same_bits

WRITTEN = 10**9  # when the inputs were, which git does not keep


@pytest.mark.parametrize("stored", sorted((ROOT / "tests/formats").iterdir()), ids=lambda p: p.name)
def test_a_job_file_an_output_and_an_unfinished_job(cli, stored):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    for path in Path("in.zarr").rglob("*"):
        os.utime(path, (WRITTEN, WRITTEN))
    assert "1 skipped" in cli("batch", "job.yaml")[1]
    (finished,) = Path().glob("finished.*")
    status, out, _ = cli("verify", finished)
    assert status == 0 and ("iterate" in stored.name or "recomputed 1 sample" in out)
    job, read = Path("job.yaml"), load if finished.is_dir() else tifffile.imread
    job.write_text(job.read_text().replace("finished", "unfinished"))
    assert "resumed at 50%" in cli("batch", job)[1]
    assert_same_bits(read(f"un{finished}"), read(finished))
