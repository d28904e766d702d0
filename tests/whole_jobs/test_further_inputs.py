"""A job with several inputs is guarded, recorded, resumed and verified like any other."""

import json
from pathlib import Path

import generate
import images
import numpy as np
import pytest
import tifffile
import zarr
from generate import load, snapshot, stopped, store

import pipeline as pl

RAW, DARK = generate.image((4, 32, 32), "uint8"), generate.image((32, 32), "uint8", seed=1)
MINUS = "calc:expression=image-dark"
HERE = "--cluster", "none"


@pytest.fixture(autouse=True)
def inputs(in_an_empty_folder):
    store("raw.zarr", RAW, chunks=(2, 16, 16))
    store("dark.zarr", DARK)


def corrected():
    return pl.open("raw.zarr") - pl.open("dark.zarr")


@pytest.mark.parametrize("output", ["dark.zarr", "dark.zarr/inner.zarr", "./x/../dark.zarr"])
def test_a_further_input_is_never_overwritten(output, cli, tmp_path):
    Path("x").mkdir()
    before = snapshot(tmp_path)
    status, _, error = cli(
        "run", "raw.zarr", output, MINUS, "--with", "dark=dark.zarr", "--overwrite"
    )
    assert status and "input" in error
    with pytest.raises(pl.PipelineError, match="input"):
        corrected().save(output, overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_job_is_resumed_only_while_its_further_input_is_the_same():
    stopped(corrected(), "out.zarr", 0.4, tile=(2, 16, 16), chunks=(2, 16, 16))
    report = corrected().save("out.zarr", resume=True, tile=(2, 16, 16), chunks=(2, 16, 16))
    assert report.resumed > 0
    np.testing.assert_array_equal(load("out.zarr"), RAW - DARK.astype(float))

    stopped(corrected(), "next.zarr", 0.4, tile=(2, 16, 16), chunks=(2, 16, 16))
    zarr.open_array("dark.zarr")[:2] = 7
    for output in ("next.zarr", "out.zarr"):
        with pytest.raises(pl.PipelineError, match="dark"):
            corrected().save(output, resume=True, tile=(2, 16, 16), chunks=(2, 16, 16))


def test_an_array_operand_is_part_of_the_job():
    (pl.open("raw.zarr") - DARK).save("out.zarr")
    assert "Skipped" in str((pl.open("raw.zarr") - DARK.copy()).save("out.zarr", resume=True))
    with pytest.raises(pl.PipelineError):
        (pl.open("raw.zarr") - DARK[::-1]).save("out.zarr", resume=True)


def test_verify_recomputes_from_every_input_also_when_one_has_moved(cli, device):
    steps = MINUS, "normalize", "resample:factor=1.5", "project:method=mean"
    given = "--with", "dark=dark.zarr", "--device", device, *HERE
    assert cli("run", "raw.zarr", "out.zarr", *steps, *given)[0] == 0
    assert "dark.zarr" in cli("info", "out.zarr")[1]
    Path("dark.zarr").rename("moved.zarr")
    status, out, _ = cli("verify", "out.zarr", "--with", "dark=moved.zarr")
    assert status == 0 and "No pixel was recomputed" not in out
    store("other.zarr", DARK // 2)
    assert cli("verify", "out.zarr", "--with", "dark=other.zarr")[0] == 1


def test_each_image_of_a_batch_has_its_own_mask_and_threshold(cli):
    for folder in ("in", "masks"):
        Path(folder).mkdir()
    tifffile.imwrite("in/dark.tif", DARK // 8)
    for name, gain in (("a", 1), ("b", 9)):
        tifffile.imwrite(f"in/{name}.tif", RAW[0].astype("uint16") * gain)
        tifffile.imwrite(f"masks/{name}.tif", (RAW[gain % 3] > 99).astype("uint8"))
    Path("job.yaml").write_text(
        "version: 1\ninput: in/*.tif\noutput: out/{name}.zarr\ncluster: none\n"
        "with:\n  dark: in/dark.tif\n  tissue: masks/{name}.tif\n"
        "steps:\n  - calc: {expression: (image - dark) * tissue}\n"
        "  - normalize: {low: 0, high: 100}\n"
    )
    assert cli("batch", "job.yaml")[0] == 0
    assert sorted(path.name for path in Path("out").glob("*.zarr")) == ["a.zarr", "b.zarr"]
    for name, gain in (("a", 1), ("b", 9)):
        values = (RAW[0] * float(gain) - DARK // 8) * (RAW[gain % 3] > 99)
        expected = (values - values.min()) / np.ptp(values)
        np.testing.assert_allclose(load(f"out/{name}.zarr"), expected, atol=1e-6)


def test_every_image_of_a_plate_is_corrected_binned_and_normalized_by_itself(cli):
    wells = {"A/1/0": RAW[0], "B/2/0": RAW[1] // 2}
    images.plate("plate.ome.zarr", wells)
    steps = MINUS, "bin:factor=2", "normalize:low=0,high=100"
    given = "--with", "dark=dark.zarr", *HERE
    assert cli("run", "plate.ome.zarr", "out.ome.zarr", *steps, *given)[0] == 0
    images.validated("out.ome.zarr", "HCS")
    for path, values in wells.items():
        means = (values - DARK.astype(float)).reshape(16, 2, 16, 2).mean((1, 3))
        (level, *_) = images.levels(f"out.ome.zarr/{path}")
        np.testing.assert_allclose(level.data, (means - means.min()) / np.ptp(means), atol=1e-6)
        assert level.scale == {"y": 1, "x": 1}
    assert cli("verify", "out.ome.zarr")[0] == 0
    rows = json.loads(cli("stats", "plate.ome.zarr", "--format", "json")[1])
    assert {row["image"]: row["max"] for row in rows} == {k: v.max() for k, v in wells.items()}


def test_a_preview_takes_further_inputs(cli):
    steps = MINUS, "project:method=max", "threshold:value=otsu"
    status, _, error = cli(
        "preview", "raw.zarr", *steps, "-o", "look.png", "--with", "dark=dark.zarr"
    )
    assert status == 0 and Path("look.png").stat().st_size, error


def test_a_whole_job_on_a_cluster_is_resumed(client):
    image = corrected().gaussian(1).normalize().bin(2, along="yx")
    stopped(image, "out.zarr", 0.96, tile=(1, 4, 4), chunks=(1, 4, 4))
    report = image.save("out.zarr", resume=True, tile=(1, 4, 4), chunks=(1, 4, 4))
    assert report.resumed > 0
    np.testing.assert_array_equal(load("out.zarr"), image.to_dask().compute())


def test_an_expression_need_not_use_the_main_input(cli):
    given = "calc:expression=dark*2", "--with", "dark=dark.zarr", *HERE
    assert cli("run", "raw.zarr", "out.zarr", *given)[0] == 0
    np.testing.assert_array_equal(pl.open("out.zarr").compute(), DARK * 2.0)
    status, out, _ = cli("verify", "out.zarr")
    assert status == 0 and "No pixel was recomputed" not in out
    assert cli("run", "raw.zarr", "raw.zarr", *given, "--overwrite")[0] != 0
