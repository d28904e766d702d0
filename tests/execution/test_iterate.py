"""Iterated steps agree with SciPy, and give the same bits however they are run."""

import random
import re

import dask.array as da
import generate
import numpy as np
import pytest
from generate import load, store
from iterations import CROSS, JACOBI, hot_plate, iterated
from marks import slow
from planning import force_streaming
from reference import MODES, assert_right, assert_same_bits
from scipy import ndimage

import pipeline as pl

PUBLISHED = (
    "0.250000 0.002397 0.001204 0.000804 0.000603 0.000483 0.000403 0.000345 0.000302 0.000269"
)


@pytest.mark.parametrize("side", [256, pytest.param(4096, marks=pytest.mark.gpu)])
def test_the_published_jacobi_table(side, out):
    report = pl.open(hot_plate(side)).iterate(JACOBI, n=1000, border="fixed").save(out)
    assert " ".join(f"{change:.6f}" for change in report.changes[::100]) == PUBLISHED
    assert (report.sweeps, len(report.changes), report.converged) == (1000, 1000, None)
    assert "1,000 sweeps" in str(report)
    expected, _ = iterated(hot_plate(256), lambda x: ndimage.correlate(x, CROSS), 1000, (1, 1))
    np.testing.assert_allclose(load(out)[:120, :120], expected[:120, :120], atol=1e-9)


@pytest.mark.parametrize("edge", [*MODES, "fixed"])
@pytest.mark.parametrize(
    ("shape", "taps", "dtype", "origin"),
    [
        ((70, 300), (3, 3), "float64", 0),
        slow((2, 33, 131), (5, 5), "float32", 0),
        ((40, 122), (2, 3), "float32", [0, 1]),
        slow((5, 250), (9, 1), "float64", 0),
        ((31, 5), (1, 9), "float32", 0),
        slow((12, 13, 14), (3, 3, 3), "float32", 0),
    ],
)
def test_masks_at_every_edge(device, shape, taps, dtype, origin, edge, out):
    rng, values = np.random.default_rng(1), generate.image(shape, dtype)
    weights = rng.random(taps) * (rng.random(taps) < 0.8)
    weights = (weights / weights.sum()).reshape((1,) * (len(shape) - len(taps)) + taps)
    given = {"weights": weights, "origin": origin, "mode": edge.replace("fixed", "wrap"), "cval": 3}
    steps = [{"correlate": given}, "linear:scale=0.9,offset=2"]
    rim = [
        n // 2 + o for n, o in zip(weights.shape, np.broadcast_to(origin, len(shape)), strict=True)
    ]
    expected, changes = iterated(
        values,
        lambda x: 0.9 * ndimage.correlate(x, **given) + 2,
        11,
        rim if edge == "fixed" else None,
    )
    if edge == "fixed" and any(n <= 2 * r for n, r in zip(shape, rim, strict=True)):
        with pytest.raises(ValueError, match="would hold all 5 pixels"):
            pl.open(values).iterate(steps, n=11, border="fixed")
        return
    image = pl.open(values).iterate(steps, n=11, border="fixed" if edge == "fixed" else None)
    report = image.save(out, device=device)
    np.testing.assert_allclose(load(out), expected, atol=1e-5 * abs(values).max())
    np.testing.assert_allclose(report.changes, changes, atol=1e-5 * abs(values).max())
    assert_same_bits(image.compute(device=device, tile=[max(n // 3, 1) for n in shape]), load(out))


@pytest.mark.parametrize("seed", generate.seeds(40, quick=4))
def test_any_steps_by_every_way(device, seed, tmp_path, out, monkeypatch):
    rng, other = random.Random(seed), np.random.default_rng(seed)
    axes, shape = generate.axes_and_shape(other)
    values = generate.image(shape, rng.choice(["uint8", "int16", "float32", "float64"]), seed)
    before, inner, after = (
        [generate.step(other, axes, shape) for _ in range(rng.randrange(least, least + 2))]
        for least in (0, 1, 0)
    )
    n, nodata = rng.randrange(4), values.flat[0].item() if seed % 4 == 0 else None
    source = rng.choice([values, da.from_array(values, 9), store(tmp_path / "in.zarr", values)])

    def image(**how):
        opened = pl.open(source, axes=axes, nodata=nodata).apply(before)
        return opened.iterate(inner, n=n, **how).apply(after)

    steps = [*before, {"iterate": {"steps": inner, "n": n}}, *after]
    expected = pl.apply(values, steps, axes=axes, nodata=nodata, device=device)
    if n and nodata is None:
        assert_right(expected, values, before + inner * n + after, axes)
    tile = generate.tile(other, shape)
    assert_same_bits(image(depth=rng.randint(1, 3)).compute(device=device, tile=tile), expected)
    assert_same_bits(image().to_dask(device=device, tile=tile).compute(), expected)
    crop = tuple(slice(n // 2, n // 2 + 2) for n in shape)
    assert_same_bits(image()[crop].compute(device=device), expected[crop])
    force_streaming(monkeypatch)
    image(depth=2).save(out, device=device, chunks=7, tile=[max(n // 2, 1) for n in shape])
    assert_same_bits(load(out), expected)


@pytest.mark.parametrize(
    ("depth", "tile"), [(None, None), slow(1, 40), (7, (12, 64)), slow(50, 32)]
)
@pytest.mark.parametrize("streams", [False, True])
def test_tol_stops_at_one_sweep_whatever_the_rounds(device, depth, tile, streams, out, monkeypatch):
    if streams:
        force_streaming(monkeypatch)
    expected, changes = iterated(
        hot_plate(64), lambda x: ndimage.correlate(x, CROSS), 99, (1, 1), 0.01
    )
    given = {"steps": JACOBI, "tol": 0.01, "border": "fixed", "depth": depth}
    image = pl.open(hot_plate(64)).iterate(**given)
    assert ("streamed" in str(image.plan(tile=tile))) == streams
    report = image.save(out, device=device, tile=tile, chunks=4)
    assert report.converged and report.sweeps == len(changes) == 24
    assert report.changes == pytest.approx(changes) and load(out) == pytest.approx(expected)
    assert_same_bits(pl.apply(hot_plate(64), {"iterate": given}, device=device), load(out))
    assert_same_bits(image[5:9].compute(device=device), load(out)[5:9])


def test_n_is_the_most_for_a_tol_and_each_iterate_counts(out):
    image = pl.open(hot_plate(20)).iterate(JACOBI, n=5, tol=1e-9).iterate("maximum:size=3", tol=0)
    report = image.save(out)
    assert report.converged is False and "still above tol" in str(report)
    assert report.sweeps == 5 + 20 and report.changes[-1] == 0 and np.ptp(load(out)) == 0


def test_an_image_larger_than_the_memory_streams(out, tmp_path):
    values = generate.image((1500, 1500), "float64")
    image = pl.open(store(tmp_path / "in.zarr", values, chunks=(100, 500))).iterate(JACOBI, n=30)
    plan = image.plan(memory="16MB", device="cpu")
    assert "streamed" in str(plan) and plan.memory <= 16e6 < values.nbytes
    assert int(re.search(r"(\d+) at a time", str(plan))[1]) > 4
    image.save(out, memory="16MB", device="cpu")
    assert_same_bits(load(out), image.compute(device="cpu"))


def test_an_axis_of_length_one_has_no_border(device):
    step = {"iterate": {"steps": "uniform:size=3", "n": 5, "border": "fixed"}}
    found = pl.apply(hot_plate(9)[None], step, device=device)[0]
    assert found == pytest.approx(
        iterated(hot_plate(9), lambda x: ndimage.uniform_filter(x, 3), 5, (1, 1))[0]
    )


@pytest.mark.parametrize(("depth", "tile"), [slow(1, 7), (3, (20, 9)), (5, (45, 100))])
def test_a_sweep_that_wraps_and_reflects_is_still_cut_into_tiles(device, depth, tile, monkeypatch):
    values = generate.image((50, 61), "float64")
    steps = [{"uniform": {"size": 3, "mode": "wrap"}}, {"maximum": {"size": [2, 3]}}]
    image = pl.open(values).iterate(steps, n=6, depth=depth).uniform(5, mode="wrap")
    expected = pl.apply(values, image.steps, device=device)
    assert_right(expected, values, steps * 6 + image.steps[1:], "yx")
    assert image.plan(tile=tile)._loops[0].usual.pass_.halo == (2 * depth,) * 2
    assert_same_bits(image.compute(device=device, tile=tile), expected)
    assert_same_bits(image.to_dask(device=device, tile=tile).compute(), expected)
    assert_same_bits(image[:3, 58:].compute(device=device), expected[:3, 58:])
    force_streaming(monkeypatch)
    assert_same_bits(image.compute(device=device, tile=tile), expected)


def test_integers_are_rounded_once_and_holes_stay(device):
    values = np.array([0, 0, 9, 0, 255, 0, 1], "uint8")
    step = {"iterate": {"steps": "linear:scale=1.2", "n": 10}}
    assert pl.apply(values, step, nodata=255, device=device).tolist() == [0, 0, 56, 0, 255, 0, 6]
    blurred = pl.open(values, nodata=255).iterate("uniform:size=3", tol=1e-4).compute(device=device)
    assert blurred.tolist() == [2, 2, 2, 2, 255, 1, 1]


def test_channels_and_units_reach_the_steps():
    values = generate.image((2, 20, 30), "float32")
    image = pl.open(values, axes="cyx", spacing="2um")
    found = image.iterate("gaussian:sigma=2um", n=3, channels=1).compute()
    assert_right(found, values, [{"gaussian": {"sigma": 1, "channels": [1]}}] * 3, "cyx")
    with pytest.raises(ValueError, match="labels"):
        pl.open(values, categorical=True).iterate("uniform:size=3", n=2)


def test_divergence_stops_with_its_sweep_and_leaves_nothing(device, tmp_path, out):
    values = np.ones((20, 30), "float32")
    source, step = store(tmp_path / "in.zarr", values), {"steps": "linear:scale=10", "n": 10**6}
    for run in (
        lambda: pl.open(source).iterate(**step, checkpoint=5).save(out, device=device, tile=8),
        lambda: pl.apply(values, {"iterate": step}, device=device),
    ):
        with pytest.raises(RuntimeError, match=r"diverged.*NaN.* after sweep 39\."):
            run()
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]
    values[3, 4] = np.nan
    with pytest.raises(pl.PipelineError, match=r"NaN after sweep 1\. .*give nodata"):
        pl.open(values).iterate("uniform:size=3", tol=0.1).compute(device=device)


@pytest.mark.parametrize(
    "text",
    [
        "iterate:steps=uniform:size=3,n=4",
        "iterate:n=4,steps='uniform:size=3,mode=reflect'",
        "iterate:steps=[uniform:size=3,mode=reflect,linear],n=4",
        "iterate:steps=[uniform:size=[3,3],mode=reflect,'linear:scale=1,offset=0'],n=4",
        "iterate:steps=[{uniform: {size: [3,3]}}],n=4,border=mode",
    ],
)
def test_on_the_command_line(cli, text):
    values = generate.image((20, 30))
    words = "run", store("in.zarr", values), "out.zarr", text, "--cluster=none", "--resume"
    status, printed, _ = cli(*words)
    assert status == 0 and re.search(r"sweeps +4, 4 at a time", printed) and "4 sweeps" in printed
    assert_right(load("out.zarr"), values, [{"uniform": {"size": 3}}] * 4, "yx")
    assert "Skipped" in cli(*words)[1] and cli("verify", "out.zarr")[0] == 0


def test_a_job_file_with_weights_beside_it(tmp_path):
    image = pl.open(store(tmp_path / "in.zarr", hot_plate(50)))
    image = image.iterate([{"correlate": {"weights": np.full((33, 33), 1e-3)}}, JACOBI], n=2, tol=0)
    image.write_job(tmp_path / "job.yaml", output="out.zarr")
    assert "weights-" in (tmp_path / "job.yaml").read_text()
    assert pl.read_job(tmp_path / "job.yaml").steps == image.steps


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"steps": JACOBI}, "needs n, tol or both"),
        ({"steps": [], "n": 1}, "empty"),
        ({"steps": "blur", "n": 1}, "no step 'blur'"),
        ({"steps": JACOBI, "n": -1}, "iterate: n"),
        ({"steps": JACOBI, "tol": -1}, "iterate: tol"),
        ({"steps": JACOBI, "n": 1, "border": "wrap"}, "iterate: border"),
        ({"steps": "iterate:steps=linear,n=1", "n": 1}, "another iterate"),
        ({"steps": "uniform:size=3,along=z", "n": 1}, "iterate: uniform: along"),
    ],
)
def test_bad_parameters_are_refused(given, says):
    with pytest.raises(ValueError, match=says):
        pl.open(hot_plate(9)).iterate(**given)
