"""Makes the folders in tests/formats for the current format version of the record.

    python tests/make_formats.py

Each gets an input, a job file, its finished output, and the same job stopped half way. The inputs
are zipped, since a file on a disk is known by its inode, which git does not keep, and a file in a
zip by its checksum. Once a version is released, its folders must never be made again.
"""

import shutil
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent / "helpers"))

import generate
import images
import numpy as np
import tifffile

from pipeline.diagnostics.progress import following
from pipeline.diagnostics.watch import Audience
from pipeline.jobs.job_files import read_job_file
from pipeline.outputs import provenance

IMAGE = generate.image((32, 32), "uint8")
JOB = "version: 1\ninput: {}\noutput: finished.{}\ndevice: cpu\ncluster: none\n{}\n"


def with_labels(folder):
    images.ome_zarr(folder / "a.ome.zarr", IMAGE, "yx", "0.5", labels=IMAGE // 64)
    return "in.zip", "ome.zarr", "tile: 16\nsteps:\n  - median: {size: 3}\n  - linear: {scale: 3}"


def with_side_files(folder):
    tifffile.imwrite(folder / "a.tif", IMAGE)
    (folder / "a.tfw").write_text("10\n0\n0\n-10\n500005\n3999995\n")
    band = "<NoDataValue>0</NoDataValue><Scale>0.5</Scale>"
    aux = f'<PAMDataset><PAMRasterBand band="1">{band}</PAMRasterBand></PAMDataset>'
    (folder / "a.tif.aux.xml").write_text(aux)
    return "in.zip/a.tif", "tif", "tile: 16\nchunks: 16\nsteps:\n  - uniform: {size: 3}"


def iterated(folder):
    np.save(folder / "a.npy", IMAGE[:8, :12])
    step = "iterate: {steps: [{gaussian: {sigma: 2um}}], n: 9, checkpoint: 5}"
    return "in.zip/a.npy", "ome.tif", f"spacing: 2um\nnodata: 0\nsteps:\n  - {step}"


def with_two_inputs(folder):
    np.save(folder / "a.npy", IMAGE)
    np.save(folder / "dark.npy", IMAGE.T // 4)
    steps = "calc: {expression: abs(image - dark)}", "astype: {dtype: uint8}", "normalize: {low: 5}"
    given = "with: {dark: in.zip/dark.npy}\ntile: 16\nchunks: 16\nsteps:"
    return "in.zip/a.npy", "zarr", "\n  - ".join([given, *steps])


def run(path, stop_at=2):
    def progress(done, total):
        if done >= stop_at * total:
            raise KeyboardInterrupt

    silent = types.SimpleNamespace(answers=lambda: None)  # so that only whole tiles count
    with (
        following(progress) as tell,
        mock.patch("pipeline.execution.runner.Poll", lambda *_: silent),
    ):
        read_job_file(path, {})[0].opened().run(None, Audience(tell))


def make(write_input, target):
    with tempfile.TemporaryDirectory() as name:
        (content := Path(name, "content")).mkdir()
        (folder := Path(name, target.name)).mkdir()
        text, path = JOB.format(*write_input(content)), folder / "job.yaml"
        shutil.make_archive(folder / "in", "zip", content)
        path.write_text(text.replace("finished", "unfinished"))
        try:  # past any checkpoint or statistic, and after two of the four tiles
            run(path, stop_at=0.6 if "iterate" in text else 0.7 if "normalize" in text else 0.4)
        except KeyboardInterrupt:
            path.write_text(text)
        run(path)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(folder, target)


if __name__ == "__main__":
    for suffix, maker in {
        "": with_labels,
        "-geotiff": with_side_files,
        "-iterate": iterated,
        "-graph": with_two_inputs,
    }.items():
        make(maker, Path(__file__).parent / "formats" / f"v{provenance.VERSION}{suffix}")
