"""Lengths are measured on the ground. The references are the formulas for a sphere."""

import math

import generate
import numpy as np
import pytest
from images import geotiff
from rasterio import Affine

import pipeline as pl

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

BAND = generate.image((1, 200, 200), "uint8")
RADIUS, DEGREE = 6378137, 111_195  # in metres
AT_60_NORTH = RADIUS * math.log(math.tan(math.radians(45 + 60 / 2)))


def opened(crs, transform, **profile):
    return pl.open(geotiff("in.tif", BAND, crs=crs, transform=Affine(*transform), **profile))


def metres(image):
    return [image._node.spec.spacing[letter].to(0) for letter in "yx"]


@pytest.mark.parametrize(
    ("crs", "transform", "sizes"),
    [
        ("EPSG:32610", (10, 0, 2e5, 0, -20, 4e6), (20, 10)),
        ("EPSG:32610", (6, -16, 5e5, 8, 12, 4e6), (20, 10)),  # turned
        ("EPSG:32610+5703", (10, 0, 5e5, 0, -20, 4e6), (20, 10)),
        ("EPSG:2227", (10, 0, 6.5e6, 0, -20, 2e6), (20 * 1200 / 3937, 10 * 1200 / 3937)),  # feet
        ('LOCAL_CS["site",UNIT["metre",1]]', (2, 0, 0, 0, -3, 9), (3, 2)),
    ],
)
@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_regional_grid_counts_as_it_is(crs, transform, sizes, version):
    assert metres(opened(crs, transform, geotiff_version=version)) == pytest.approx(sizes, rel=1e-9)


@pytest.mark.parametrize(
    ("crs", "transform", "sizes"),
    [
        ("EPSG:3857", (10, 0, 0, 0, -10, AT_60_NORTH), (5, 5)),
        ("EPSG:3857", (10, 0, 20037000, 0, -10, -AT_60_NORTH), (5, 5)),  # across the date line
        ("EPSG:4326", (1e-4, 0, 10, 0, -1e-4, 60), (DEGREE * 1e-4, DEGREE * 0.5e-4)),
        ("EPSG:4326", (1e-3, 0, 270, 0, 1e-3, 0), (DEGREE * 1e-3, DEGREE * 1e-3)),
        ("EPSG:4807", (1e-3, 0, 0, 0, -1e-3, 0), (DEGREE * 0.9e-3, DEGREE * 0.9e-3)),  # in grads
        ("+proj=longlat +R=3390000", (1e-3, 0, 0, 0, -1e-3, 0), (59.17, 59.17)),  # Mars
        (
            "EPSG:6933",
            (10, 0, 0, 0, -10, 0),
            (10 * math.cos(math.pi / 6), 10 / math.cos(math.pi / 6)),
        ),
    ],
)
def test_any_other_is_measured(crs, transform, sizes):
    assert metres(opened(crs, transform)) == pytest.approx(sizes, rel=7e-3)


def test_a_blur_on_web_mercator():
    image = opened("EPSG:3857", (10, 0, 0, 0, -10, AT_60_NORTH)).gaussian("100m")
    assert image.plan().halo == (80, 80)


@pytest.mark.parametrize(
    ("crs", "transform", "why"),
    [
        ("EPSG:4326", (0.05, 0, 0, 0, -0.05, 60), "differ by over 10%"),
        ("EPSG:4326", (1.8, 0, -180, 0, -0.9, 90), "differ by over 10%"),
        ("EPSG:3857", (1e4, 0, 0, 0, -1e4, AT_60_NORTH), "differ by over 10%"),
        ("+proj=geos +h=35786023 +ellps=GRS80", (6e4, 0, -6e6, 0, -6e4, 6e6), "off the Earth"),
        (None, (10, 0, 0, 0, -10, 0), "--spacing"),
    ],
)
def test_a_length_is_refused_where_pixels_have_no_one_size(crs, transform, why):
    image = opened(crs, transform)
    with pytest.raises(ValueError, match=why):
        image.gaussian("20km")
    expected = pl.open(BAND[0]).gaussian(2).compute()
    np.testing.assert_array_equal(image.gaussian(2).compute(), expected)
    given = pl.open("in.tif", spacing="10km")
    np.testing.assert_array_equal(given.gaussian("20km").compute(), expected)
    assert metres(given[:9]) == [1e4, 1e4]


def test_a_slice_has_the_size_of_its_own_pixels():
    image = opened("EPSG:4326", (0.05, 0, 0, 0, -0.05, 60.5))
    part = image[:20]
    assert metres(part) == pytest.approx([DEGREE * 0.05, DEGREE * 0.025], rel=7e-3)
    assert part.gaussian("5.6km").plan().halo == (4, 8)
    part.save("part.tif")
    assert metres(pl.open("part.tif")) == metres(part)
