"""`Image.map`: the user's own function."""

import generate
import numpy as np
import pytest
from reference import assert_same_bits

import pipeline as pl

IMAGE = generate.image((90, 100), "uint8")


def rise(block):
    """Looks two pixels ahead along the last axis. Works on NumPy and CuPy."""
    result = block * 0
    result[..., :-2] = block[..., 2:] - block[..., :-2]
    return result


def test_tiles_give_what_the_whole_image_would(device):
    chain = pl.open(IMAGE).maximum(3).map(rise, halo={"x": 2}, dtype="int16").minimum(2)
    before = pl.apply(IMAGE, "maximum:size=3").astype("int16")
    expected = pl.apply(rise(before), "minimum:size=2")
    assert chain.plan(device=device).halo == (2, 4)
    assert_same_bits(chain.compute(device=device, tile=(40, 17)), expected)


def test_the_function_gets_a_float_block_of_its_own_with_every_channel(device):
    seen = set()

    def swap_channels(block):
        seen.add((type(block).__module__, block.dtype.name, block.shape[0]))
        swapped = block[::-1].copy()
        block[...] = 0
        return swapped

    image = generate.image((3, 8, 8))
    result = pl.open(image, axes="cyx").map(swap_channels).compute(device=device, tile=(1, 4, 4))
    assert seen == {({"cpu": "numpy", "gpu": "cupy"}[device], "float32", 3)}
    assert_same_bits(result, generate.image((3, 8, 8))[::-1])
    assert_same_bits(image[::-1], result)


def test_the_result_is_not_rounded_to_the_working_float(device):
    labels = pl.open(IMAGE).map(lambda block: block.astype("int32") + 2**30 + 1, dtype="int32")
    assert_same_bits(labels.compute(device=device), IMAGE.astype("int32") + 2**30 + 1)
    above = pl.open(IMAGE).map(lambda block: block > 9).compute(device=device)
    assert_same_bits(above, (IMAGE > 9).astype("float32"))


@pytest.mark.parametrize("image", [IMAGE, np.zeros((90, 100))])
def test_the_check_finds_a_halo_that_is_too_narrow(device, image):
    blurred = pl.open(image).gaussian(1)
    assert blurred.map(rise, halo=2, check=device).shape == image.shape
    with pytest.raises(ValueError, match="too narrow along x"):
        blurred.map(rise, halo=1, check=device)


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda block: block[1:], r"returned \(89, 100\)"),
        (lambda block: None, "NoneType"),
        (lambda block: block * 1j, "complex"),
        (lambda block: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_function_that_misbehaves_is_named(device, function, says):
    with pytest.raises(pl.PipelineError, match=f"map: <lambda> .*{says}"):
        pl.open(IMAGE).map(function).compute(device=device)


def test_map_is_for_python_alone():
    with pytest.raises(ValueError, match=r"only as Image\.map"):
        pl.apply(IMAGE, "map:function=print")
    with pytest.raises(TypeError, match="callable"):
        pl.open(IMAGE).map("print")


def test_chosen_channels_take_the_result_but_the_function_sees_all(device):
    image = np.array([1.0, 2, 6])[:, None, None] * np.ones((3, 4, 4))

    def less_the_mean(block):
        block -= block.mean(0)
        return block

    chain = pl.open(image, axes="cyx").map(less_the_mean, channels=[0, 2]).linear(channels=0)
    for tile in (None, (1, 2, 2)):
        assert chain.compute(device=device, tile=tile)[:, 1, 1].tolist() == [-2, 2, 3]


def test_the_check_is_not_fooled_by_a_sparse_image():
    image = np.zeros((200, 200))
    image[80, 80] = 5
    with pytest.raises(ValueError, match="too narrow along x"):
        pl.open(image).map(rise, halo=1, check=True)


@pytest.mark.timeout(60)
def test_the_function_may_run_a_job_of_its_own(device):
    def inner(block):
        on_host = block.get() if hasattr(block, "get") else block
        return block * 0 + pl.open(on_host).linear(0, 2).compute(tile=4, device=device).max()

    assert (pl.open(np.ones((32, 32))).map(inner).compute(tile=8, device=device) == 2).all()
