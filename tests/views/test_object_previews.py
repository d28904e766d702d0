"""Previews of the steps on objects."""

import io

import numpy as np
import pytest
from generate import store
from object_reference import in_raster_order
from PIL import Image
from scipy import ndimage

import pipeline as pl
from pipeline.views import knobs, objects

VALUES = np.zeros((40, 60, 80), "uint8")
VALUES[18:23, 25:30, 32:37] = VALUES[18:23, 33:36, 40:70] = VALUES[5:, 22:24, 42:46] = 200
VALUES[:3, :3, :3] = VALUES[20, 38, 32] = 200


def labelled(source=VALUES):
    return pl.open(source).threshold(100).label()


def test_a_small_image_shows_the_jobs_own_labels(device):
    preview = labelled().preview(size=20, device=device)
    np.testing.assert_array_equal(preview.after, ndimage.label(VALUES)[0][preview.region])
    assert (
        preview.notes == ("1 of 4 objects runs out of the region.",) and not preview.is_approximate
    )
    assert labelled().preview(device=device).notes == ()


def test_a_large_image_is_read_only_around_the_region(monkeypatch, tmp_path, device):
    monkeypatch.setattr(objects, "_MOST_PIXELS", 20 * 20 * 12)
    source = store(tmp_path / "in.zarr", VALUES, chunks=(10, 10, 10))
    (source / "c/0/0/0").write_bytes(b"damaged")
    for image in (
        labelled(source),
        pl.open(source).threshold(100).fill_holes().split(20).maximum(1),
    ):
        preview = image.preview(size=20, device=device)
        expected = in_raster_order(ndimage.label(VALUES)[0][preview.region])
        np.testing.assert_array_equal(in_raster_order(preview.after), expected)
        assert preview.is_approximate and "within the region alone" in preview.notes[0]
        assert preview.notes[1] == "2 of 4 objects run out of the region."
    distance = pl.open(source).threshold(100).distance().preview(size=20, device=device)
    assert distance.after.max() == 3 and distance.notes[1] == "An object runs out of the region."


@pytest.mark.parametrize(("x", "is_white"), [(slice(30, 50), True), (slice(30, 75), False)])
def test_labels_are_drawn_in_colour_and_a_cut_object_is_marked_in_white(x, is_white):
    preview = labelled().preview(y=slice(20, 40), x=x)
    sheet = np.asarray(Image.open(io.BytesIO(preview._repr_png_())))
    zoom, column = 512 // (x.stop - x.start), (sheet.shape[1] - 10) // 3

    def colours(row, at):
        top, left = 42 + (row - 20) * zoom + 1, 10 + (at - 30) * zoom + 1
        return [sheet[top, left + panel * column].astype(int) for panel in range(3)]

    image, over, label = colours(27, 34)
    assert np.ptp(image) == 0 < np.ptp(label)
    np.testing.assert_allclose(over, 0.65 * image + 0.35 * label, atol=1)
    _, outline, other = colours(33, 45)
    assert (other != label).any() and (outline == (255 if is_white else other)).all()


def test_min_distance_has_a_slider():
    y, x = np.ogrid[:21, :35]
    disks = (np.hypot(y - 10, x - 10) < 9) | (np.hypot(y - 10, x - 24) < 9)
    image = pl.open(disks).fill_holes().split(5)
    (knob,) = knobs.knobs(image._node, 0, 1)
    assert image.explore().preview.after.max() == 2 and knob.high >= 20
    assert pl.Image(knobs.tuned(image._node, {knob: 20})).compute().max() == 1
