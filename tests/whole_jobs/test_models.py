"""`map` with a model: its setup, fixed blocks, blending, other channels, memory and PyTorch."""

import json
import os
from pathlib import Path

import generate
import numpy as np
import pytest
import scipy.ndimage as ndi
from generate import load, store
from reference import assert_same_bits

import pipeline as pl

VALUES = generate.image((37, 53), "float64")


def module_of(block):
    return np if isinstance(block, np.ndarray) else __import__("cupy")


def left_mean(block):
    """The mean of each pixel and the two to its left, where those beyond the block are 0."""
    padded = module_of(block).pad(block, [(0, 0)] * (block.ndim - 1) + [(2, 0)])
    return (padded[..., 2:] + padded[..., 1:-1] + padded[..., :-2]) / 3


@pytest.mark.parametrize("block", [(16, 12), (64, 64)])
def test_every_block_has_the_shape_that_was_asked_for(block, device):
    shapes = set()

    def model(pixels):
        shapes.add(pixels.shape)
        return left_mean(pixels)

    image = pl.open(VALUES).map(model, halo=2, block=block)
    for tile in (7, 100):
        np.testing.assert_allclose(
            image.compute(tile=tile, device=device), left_mean(VALUES), 1e-12
        )
    assert shapes == {block}


@pytest.mark.parametrize("blend", [True, 6])
def test_blending_hides_seams_and_does_not_depend_on_tiles(blend, device):
    ramp = np.broadcast_to(np.arange(100.0), (20, 100))

    def largest_jump(**options):
        image = pl.open(ramp).map(lambda b: 0 * b + b.mean(), 4, block=20, check=False, **options)
        assert_same_bits(
            image.compute(tile=9, device=device), whole := image.compute(device=device)
        )
        return np.abs(np.diff(whole)).max()

    assert largest_jump(blend=blend) < largest_jump() / 4
    same = pl.open(VALUES).map(lambda b: b, 4, block=20, blend=blend).compute(device=device)
    np.testing.assert_allclose(same, VALUES, 1e-12)


def test_other_channels_further_inputs_and_the_position(device, tmp_path):
    def model(block, weights, position):
        xp = module_of(block)
        columns = xp.arange(block.shape[-1]) + position[-1]
        return xp.stack([(block * weights).sum(0), block[0], columns + 0 * weights])

    values = np.stack([VALUES, 2 * VALUES])
    options = {"inputs": [pl.open(VALUES)], "position": True, "out_channels": ["sum", "first", "x"]}
    image = pl.open(values, axes="cyx", spacing="2um").map(model, halo="3um", **options)
    image.save(tmp_path / "out.ome.zarr", tile=16, chunks=16, device=device)
    saved = pl.open(tmp_path / "out.ome.zarr")
    assert saved.channels == ("sum", "first", "x") and saved.spacing == image.spacing
    np.testing.assert_allclose(saved.compute(), [3 * VALUES**2, VALUES, np.indices((37, 53))[1]])


@pytest.mark.parametrize("block", [None, 16])
def test_a_narrow_halo_is_reported_by_default(block, device):
    with pytest.warns(pl.PipelineWarning, match="halo.*along x|along x.*halo"):
        pl.open(VALUES).map(left_mean, halo=1, block=block).compute(device=device)


def test_a_result_of_another_shape_is_refused(out):
    with pytest.raises(pl.PipelineError, match="shape"):
        pl.open(VALUES).map(lambda b: b[1:], block=16, check=False).save(out)
    assert not out.exists()


def test_the_plan_leaves_room_for_what_the_function_allocates(device):
    def hungry(block):
        return module_of(block).stack([block] * 100).max(0)

    def pixels_at_once(function, **options):
        sizes = []
        image = pl.open(np.zeros((600, 600), "float32"))

        def noting(block):
            sizes.append(0 if block.any() else block.size)  # The test of the halo is with noise.
            return function(block)

        mapped = image.map(noting, **options)
        mapped.compute(memory="40MB", gpu_memory="40MB", device=device)
        return max(sizes)

    assert pixels_at_once(hungry) * 400 <= 40e6
    assert pixels_at_once(abs, memory=4000) * 4000 <= 40e6 < pixels_at_once(abs) * 4000


def test_new_weights_make_another_job(in_an_empty_folder, out):
    store("in.zarr", VALUES)

    def save():
        image = pl.open("in.zarr").map(
            lambda block, gain: block * gain, setup=lambda: np.load("w.npy")
        )
        return str(image.save(out, resume=True, device="cpu"))

    np.save("w.npy", 2)
    assert "Skipped" not in save() and "Skipped" in save()
    np.save("w.npy", 3)
    with pytest.raises(pl.PipelineError):
        save()
    assert Path(out).exists() and (load(out) == 2 * VALUES).all()


def test_an_image_loads_its_model_again_once_the_weights_have_changed(in_an_empty_folder):
    np.save("w.npy", 2)
    image = pl.open(VALUES).map(lambda block, gain: block * gain, setup=lambda: np.load("w.npy"))
    assert (image.compute(device="cpu") == 2 * VALUES).all()
    np.save("w.npy", [3])
    assert (image.compute(device="cpu") == 3 * VALUES).all()


def test_weights_that_a_file_of_settings_names_are_not_taken_to_be_unchanged(in_an_empty_folder):
    def load_model():
        with open("model.json") as file:  # noqa: PTH123
            return np.load(json.load(file))

    Path("model.json").write_text('"w.npy"')
    np.save("w.npy", 2)
    image = pl.open(store("in.zarr", VALUES)).map(lambda b, gain: b * gain, setup=load_model)
    image.save("out.zarr", device="cpu")
    with pytest.raises(pl.PipelineError, match="may name further files"):
        image.save("out.zarr", device="cpu", resume=True)


@pytest.mark.parametrize(("axes", "count"), [("cyx", 1), ("cyx", 3), ("yx", 1), ("yx", 2)])
def test_a_model_with_other_channels_has_a_preview(axes, count):
    values = np.stack([VALUES, VALUES]) if "c" in axes else VALUES
    image = pl.open(values, axes=axes).map(
        lambda block: np.stack([block.reshape(-1, *block.shape[-2:])[0] + 1] * count),
        out_channels=count,
    )
    preview = image.preview(device="cpu")
    assert np.allclose(preview.after, VALUES + 1) and preview._repr_png_()
    assert np.allclose(preview.before, VALUES) or (axes, count) == ("yx", 1)


@pytest.mark.parametrize("block", [None, 24])
def test_a_network_in_pytorch_gives_its_whole_image_result_without_a_copy(block, device):
    torch = pytest.importorskip("torch")

    def network(device):
        torch.manual_seed(0)
        first, second = (torch.nn.Conv2d(n, 3, 3, padding=1) for n in (2, 3))
        return torch.nn.Sequential(first, torch.nn.ReLU(), second).double().to(device)

    def predict(pixels, model):
        tensor = torch.from_dlpack(pixels)
        assert tensor.data_ptr() == (pixels.ctypes.data if device == "cpu" else pixels.data.ptr)
        with torch.no_grad():
            return model(tensor)

    values = np.stack([VALUES, ndi.uniform_filter(VALUES)])
    image = pl.open(values, axes="cyx").map(predict, 2, setup=network, block=block, out_channels=3)
    expected = network("cpu")(torch.from_numpy(values)).detach().numpy()
    np.testing.assert_allclose(image.compute(tile=16, device=device), expected, atol=1e-10)


def test_setup_runs_once_in_each_worker_process(client, tmp_path, out):
    def load_model(device):
        with (tmp_path / "calls").open("a") as file:
            file.write(f"{os.getpid()},{device}\n")
        return 3

    image = pl.open(store(tmp_path / "in.zarr", VALUES, chunks=(8, 8)))
    image.map(lambda block, gain: block * gain, setup=load_model).save(out, tile=8)
    calls = (tmp_path / "calls").read_text().split()
    assert (load(out) == 3 * VALUES).all() and len(calls) == len(set(calls)) == 2
    assert {int(call.split(",")[0]) for call in calls} == set(client.run(os.getpid).values())


def test_a_worker_that_finds_other_weights_fails_the_job(client, in_an_empty_folder):
    np.save("w.npy", 2)  # The workers were started in another folder.
    image = pl.open(VALUES).map(lambda b, _: b, setup=lambda: np.load("w.npy"), check=False)
    with pytest.raises(pl.PipelineError, match="absolute path"):
        image.compute()
