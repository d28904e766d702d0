"""OME-Zarr 0.6, and the versions and transformations that are refused."""

import json
import re
import shutil
from pathlib import Path

import generate
import numpy as np
import pytest
import zarr
from images import levels, ome_attributes, ome_group, ome_zarr, plate, validated
from scipy import ndimage

import pipeline as pl

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

STEPS = "coordinateTransformations"
IMAGE = generate.image((2, 24, 32), "uint16")
LABELS = (IMAGE % 7).astype("uint8")
CHANNEL = {"name": "c", "type": "channel", "discrete": True}
PIXELS = [CHANNEL, *({"name": a, "type": "space"} for a in "yx")]
MICRONS = [CHANNEL, *(axis | {"unit": "micrometer"} for axis in PIXELS[1:])]
INDICES = [{"name": f"dim_{n}", "type": "array"} for n in range(3)]
TURN = [[1, 0, 0], [0, 0.6, -0.8], [0, 0.8, 0.6]]


def step(kind, parameters=None, **more):
    key = "transformations" if kind in ("sequence", "byDimension") else kind
    return {"type": kind} | ({} if parameters is None else {key: parameters}) | more


def link(stated, start, end):
    ends = ({"name": each} if isinstance(each, str) else each for each in (start, end))
    return stated | dict(zip(("input", "output"), ends, strict=True))


SCALE, SHIFT = step("scale", [1, 0.5, 0.25]), step("translation", [0, 3, -2])
USUAL = step("sequence", [SCALE, SHIFT])


def group(path, version="0.6", **stated):
    return zarr.create_group(str(path), attributes={"ome": {"version": version, **stated}})


def image(path="in.zarr", first=USUAL, further=(), values=IMAGE, systems=None, **more):
    """Write an image of version 0.6. Its level leads to the system `own`, which is listed last."""
    systems = {"world": MICRONS, "own": MICRONS} | (systems or {})
    entry = {
        "coordinateSystems": [{"name": name, "axes": axes} for name, axes in systems.items()],
        "datasets": [{"path": "s0", STEPS: [link(first, {"path": "s0"}, "own")]}],
    }
    entry |= {STEPS: list(further)} if further else {}
    group(path, multiscales=[entry], **more).create_array("s0", data=values, chunks=(1, 16, 16))
    return Path(path)


def grid(path):
    """Return the axes, and the scale and translation of y and x, as ngff-zarr reads an output."""
    validated(path)
    for file in Path(path).rglob("zarr.json"):
        stated = json.loads(file.read_text())["attributes"].get("ome", {})
        assert stated.get("version", "0.5") == "0.5"
        for key in ("coordinateSystems", "input", "output", "scene", "discrete", "longName"):
            assert f'"{key}"' not in json.dumps(stated)
    first = levels(path)[0]
    return "".join(first.dims), *(
        [each[a] for a in "yx"] for each in (first.scale, first.translation)
    )


def saved(source, **options):
    report = pl.open(source).save("out.ome.zarr", overwrite=True, **options)
    return *grid("out.ome.zarr"), report.dropped


def by_ngff_zarr(dims, shape, seed=0):
    ngff_zarr = pytest.importorskip("ngff_zarr")
    random, space = np.random.default_rng(seed), [a for a in dims if a in "zyx"]
    first = ngff_zarr.to_ngff_image(
        generate.image(shape, "uint16"),
        dims=list(dims),
        scale={a: random.uniform(0.1, 3) for a in space},
        translation={a: random.uniform(-50, 50) for a in space},
        axes_units=dict.fromkeys(space, "nanometer"),
    )
    method = ngff_zarr.Methods.DASK_BIN_SHRINK
    halved = {a: 1 + (a in "yx") for a in space}
    return ngff_zarr.to_multiscales(first, [halved], method=method, chunks=16)


def assert_same_image(found, expected):
    assert list(found.dims) == list(expected.dims)
    np.testing.assert_array_equal(found.data, expected.data)
    for a in set(expected.dims) & set("zyx"):
        assert found.axes_units[a] == expected.axes_units[a]
        assert found.scale[a] == pytest.approx(expected.scale[a], rel=1e-12)
        assert found.translation[a] == pytest.approx(expected.translation[a], rel=1e-12)


@pytest.mark.parametrize(
    ("dims", "shape", "version"),
    [("cyx", (2, 24, 32), None), ("yx", (24, 32), "0.4"), ("tczyx", (2, 2, 3, 24, 32), "0.5")],
)
def test_we_read_what_ngff_zarr_reads(dims, shape, version):
    written = by_ngff_zarr(dims, shape, seed=len(dims))
    pytest.importorskip("ngff_zarr").to_ngff_zarr("in.zarr", written, version="0.6")
    paths = [level["path"] for level in ome_attributes("in.zarr")["multiscales"][0]["datasets"]]
    for path, expected in zip(
        ["", *paths], [levels("in.zarr")[0], *levels("in.zarr")], strict=True
    ):
        opened = pl.open(Path("in.zarr", path))
        assert (opened.axes, opened._node.spec.metadata.format) == (dims, "OME-Zarr 0.6")
        np.testing.assert_array_equal(opened.compute(), expected.data)
        for a in set(dims) & set("zyx"):
            assert str(opened._node.spec.spacing[a]) == f"{expected.scale[a]}nm"
            place = opened._node.spec.position[a] * expected.scale[a]
            assert place == pytest.approx(expected.translation[a])
        assert opened.save("out.ome.zarr", ome_version=version, overwrite=True).dropped == ()
        assert grid("out.ome.zarr")[0] == dims
        assert validated("out.ome.zarr").ome_zarr_version == (version or "0.5")
        assert_same_image(levels("out.ome.zarr")[0], expected)


def test_a_plate_that_ngff_zarr_wrote(cli):
    written = {"1": by_ngff_zarr("cyx", IMAGE.shape, 1), "2": by_ngff_zarr("cyx", (2, 16, 16), 2)}
    from ngff_zarr import Plate, PlateColumn, PlateRow, PlateWell, hcs

    wells = [PlateWell(f"A/{name}", 0, number) for number, name in enumerate(written)]
    stated = Plate([*map(PlateColumn, written)], [PlateRow("A")], wells, version="0.6")
    hcs.to_hcs_zarr(hcs.HCSPlate("in.zarr", stated), "in.zarr")
    for column, each in written.items():
        hcs.write_hcs_well_image("in.zarr", each, stated, "A", column, version="0.6")
    pl.open("in.zarr").save("out.ome.zarr")
    assert len(list(validated("out.ome.zarr", "HCS").well_groups)) == 2
    for column, each in written.items():
        assert grid(f"out.ome.zarr/A/{column}/0")[0] == "cyx"
        assert_same_image(levels(f"out.ome.zarr/A/{column}/0")[0], each.images[0])
    assert cli("verify", "out.ome.zarr")[0] == 0


def test_a_matrix_that_ngff_zarr_stored_in_an_array_is_named_as_dropped():
    written = by_ngff_zarr("yx", (24, 32))
    from ngff_zarr import to_ngff_zarr
    from ngff_zarr.v06 import zarr_metadata as v06

    metadata, end = written.metadata, v06.CoordinateSystemIdentifier
    own = metadata.coordinateSystems[0]
    metadata.coordinateSystems.append(v06.CoordinateSystem("atlas", own.axes))
    ends = {"input": end(name=own.name), "output": end(name="atlas"), "name": "fit"}
    metadata.coordinateTransformations = [v06.Affine(affine=[[1, 2, 3], [4, 5, 6]], **ends)]
    to_ngff_zarr("in.zarr", written, version="0.6")
    (dropped,) = saved("in.zarr")[-1]
    assert all(word in dropped for word in ("affine", "fit", "atlas"))
    assert_same_image(levels("out.ome.zarr")[0], written.images[0])
    assert Path("in.zarr", STEPS).exists() and not Path("out.ome.zarr", STEPS).exists()


@pytest.mark.parametrize("version", ["0.6", "0.6rc0", "0.6.dev4", "0.6dev2"])
def test_channels_are_not_blurred_together(version):
    found = pl.open(image(values=IMAGE.astype("float32"), version=version)).gaussian("0.5um")
    expected = ndimage.gaussian_filter(IMAGE.astype(float), (0, 1, 2))
    np.testing.assert_allclose(found.compute(), expected, rtol=1e-5)


def part(stated, own, to):
    return {"transformation": stated, "inputAxes": own, "outputAxes": to}


SAME_GRID = {
    "the other order": step("sequence", [step("translation", [0, 6, -8]), SCALE]),
    "nested": step("sequence", [step("identity"), step("sequence", [SCALE]), SHIFT]),
    "affine": step("affine", [[1, 0, 0, 0], [0, 0.5, 0, 3], [0, 0, 0.25, -2]]),
    "stored": step("sequence", [step("scale", path="numbers/scale"), SHIFT]),
    "bijection": step("bijection", forward=USUAL, inverse=step("displacements", path="numbers/d")),
    "by dimension": step(
        "byDimension",
        [
            part(step("affine", [[0, 0.5, 3], [0.25, 0, -2]]), [2, 1], [1, 2]),
            part(step("identity"), [0], [0]),
        ],
    ),
}


@pytest.mark.parametrize("first", SAME_GRID.values(), ids=SAME_GRID)
def test_one_grid_can_be_stated_in_many_ways(first):
    source = image(first=first)
    if "numbers" in str(first):
        zarr.open_group(source).create_array("numbers/scale", data=np.array(SCALE["scale"]))
    assert saved(source) == ("cyx", [0.5, 0.25], [3, -2], ())
    assert not Path("out.ome.zarr/numbers").exists()


def test_the_drafts_name_their_ends_in_strings():
    source = image(further=[link(step("rotation", TURN), "own", "world")], version="0.6.dev2")
    text = json.dumps(json.loads((source / "zarr.json").read_text()))
    (source / "zarr.json").write_text(re.sub(r'\{"(?:name|path)": ("\w+")\}', r"\1", text))
    *found, (dropped,) = saved(source)
    assert found == ["cyx", [0.5, 0.25], [3, -2]] and "'own' to 'world'" in dropped


def test_a_map_of_the_axes_says_which_axis_is_which():
    first = step("sequence", [step("mapAxis", [2, 0, 1]), SCALE, SHIFT])
    source = image(first=first, values=IMAGE.transpose(1, 2, 0))
    assert pl.open(source).axes == "yxc"
    assert saved(source) == ("cyx", [0.5, 0.25], [3, -2], ())
    np.testing.assert_array_equal(levels("out.ome.zarr")[0].data, IMAGE)


@pytest.mark.parametrize("own", [PIXELS, INDICES])
@pytest.mark.parametrize("is_inverse", [False, True])
def test_a_system_of_pixels_takes_its_size_from_the_next(own, is_inverse):
    back = step("affine", [[1, 0, 0, 0], [0, 2, 0, -6], [0, 0, 4, 8]])
    further = link(back, "world", "own") if is_inverse else link(USUAL, "own", "world")
    source = image(first=step("identity"), further=[further], systems={"own": own})
    group(source / "labels", labels=["cells"])
    image(source / "labels/cells", step("identity"), values=LABELS, systems={"own": own})
    assert saved(source) == ("cyx", [0.5, 0.25], [3, -2], ())
    assert grid("out.ome.zarr/labels/cells") == grid("out.ome.zarr")
    assert str(pl.open(source)._node.spec.spacing["x"]) == "0.25um"


UNUSABLE = {
    "rotation.*turns": step("rotation", TURN),
    "affine' named 'skew'.*shears": step("affine", [[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0]])
    | {"name": "skew"},
    "affine.*mirrors": step("affine", [[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 1, 0]]),
    "displacements.*not read": step("sequence", [SCALE, step("displacements", path="field")]),
    "coordinates.*not read": step("coordinates", path="field"),
    "projectAxis.*not read": step("projectAxis", droppedInputs=[0]),
    "warp.*not read": step("warp"),
    "scale.*3 axes": step("scale", [0.5, 0.5]),
    "scale.*lacks": step("scale", path="absent"),
    "scale.*valid": step("scale", path="../secret.zarr"),
    "mapAxis.*lacks": step("mapAxis", [0, 1, 1]),
    "byDimension.*lacks": step("byDimension", [part(step("scale", [2]), [1], [1])]),
}


def edit(path, change):
    stated = ome_attributes(path)
    change(stated)
    opened = zarr.open_group(path)
    opened.attrs.update({"ome": stated} if opened.metadata.zarr_format == 3 else stated)


def old_image(version, first=None, outer=None):
    def change(stated):
        (entry,) = stated["multiscales"]
        entry["datasets"][0] |= {STEPS: first} if first else {}
        entry |= {STEPS: outer} if outer else {}

    edit(ome_zarr("in.zarr", IMAGE, "cyx", version, 2), change)
    return Path("in.zarr")


PLACES = {
    "0.6": lambda bad: image(first=bad),
    "0.6, the only calibration": lambda bad: image(
        further=[link(bad, "own", "world")], systems={"own": PIXELS}
    ),
    "0.5": lambda bad: old_image("0.5", [SCALE, bad]),
    "0.4, the whole pyramid": lambda bad: old_image("0.4", outer=[bad]),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_grid_that_we_do_not_understand_is_refused(place):
    zarr.create_array("secret.zarr", data=np.ones(3))
    for message, bad in UNUSABLE.items():
        source = place(bad)
        for path in (source, source / "s0"):
            with pytest.raises(pl.PipelineError, match=message):
                pl.open(path)
        shutil.rmtree(source)


def test_two_calibrations_and_wrong_systems_are_refused():
    further = [link(SCALE | {"name": name}, "own", name) for name in ("world", "stage")]
    image("a.zarr", further=further, systems={"own": PIXELS, "stage": MICRONS})
    image("b.zarr", systems={"own": []})
    image("c.zarr", step("identity"), systems={"own": MICRONS[1:]})
    group("d.zarr", multiscales=[{"datasets": [{"path": "s0"}]}])
    messages = "either.*world.*or.*stage", "not define.*'own'", "3 axes, but.* 2", "no coordinate"
    for name, message in zip("abcd", messages, strict=True):
        with pytest.raises(pl.PipelineError, match=message):
            pl.open(f"{name}.zarr")


def test_only_the_level_that_is_opened_must_be_understood():
    source = old_image("0.4")
    edit(source, lambda stated: stated["multiscales"][0]["datasets"][1][STEPS].append(step("warp")))
    assert saved(source) == ("cyx", [0.5, 0.5], [0, 0], ())
    with pytest.raises(pl.PipelineError, match="warp"):
        pl.open(source / "s1")


def test_an_older_version_applies_its_transformations_in_order():
    first = [step("translation", [0, 6, -8]), step("scale", [1, 0.25, 0.5])]
    source = old_image("0.4", [*first, step("identity"), step("scale", [1, 2, 0.5])])
    assert saved(source) == ("cyx", [0.5, 0.25], [3, -2], ())


@pytest.mark.parametrize("version", ["0.7", "0.9.dev1", "1.0", "0.60", "latest"])
def test_an_unknown_version_is_refused(version):
    image("a.zarr", version=version)
    edit(ome_zarr("b.zarr", IMAGE, "cyx"), lambda s: s["multiscales"][0].update(version=version))
    group("c.zarr", version, nodes=[{"path": "s0"}]).create_array("s0", data=IMAGE)
    edit(plate("d.zarr", {"A/1/0": IMAGE[0]}), lambda s: s["plate"].update(version=version))
    plate("e.zarr", {"A/1/0": IMAGE[0]}, "0.5")
    edit("e.zarr/A/1", lambda stated: stated.update(version=version))
    for path in [*(f"{n}.zarr" for n in "abcde"), *(f"{n}.zarr/s0" for n in "abc")]:
        with pytest.raises(pl.PipelineError, match=rf"version '?{version}'?\. Only .* 0\.6"):
            pl.open(path)


@pytest.mark.parametrize("stated", [{"layout": [{"asset": "s0"}]}, [{"levels": 2}], 5])
def test_an_array_under_another_convention_for_multiscales_is_a_plain_array(stated):
    ome_group("in.zarr", "0.4", multiscales=stated).create_array("s0", data=IMAGE[0])
    assert pl.open("in.zarr/s0")._node.spec.metadata.format == "Zarr v2"


def test_an_element_of_spatialdata_stays_readable():
    def end(name):
        return {"name": name, "axes": PIXELS}

    affine = step("affine", [[*row, 0] for row in TURN])
    outer = [link(each, end("cyx"), end(n)) for each, n in ((SCALE, "small"), (affine, "global"))]
    edit(old_image("0.5", outer=outer), lambda s: s.update(version="0.5-dev-spatialdata"))
    *found, dropped = saved("in.zarr")
    assert found == ["cyx", [0.5, 0.5], [0, 0]]
    assert len(dropped) == 2 and "small" in dropped[0] and "global" in dropped[1]


def test_what_version_0_5_has_no_place_for_is_named():
    heading = {"longName": "depth", "orientation": {"type": "anatomical", "value": "left-to-right"}}
    further = [link(step("displacements", path="fields/warp"), "own", "world")]
    source = image(further=further, systems={"own": [*MICRONS[:2], MICRONS[2] | heading]})
    image(source / "fields/warp")
    zarr.open_group(source).create_group("more")
    image(source / "more/preview")
    zarr.open_group(source).create_array("tables/areas", data=np.arange(3))
    *found, dropped = saved(source)
    assert found == ["cyx", [0.5, 0.25], [3, -2]]
    for word, each in zip(("displacements", "long", "orientation", "more"), dropped, strict=True):
        assert word in each
    assert {each.name for each in Path("out.ome.zarr").iterdir()} == {"0", "tables", "zarr.json"}
    assert "displacements" in str(pl.open(source).save("out.tif").dropped)


TO_LABELS = {"name": "own", "path": "labels/cells"}
HALF = step("scale", [1, 0.5, 0.5])


@pytest.mark.parametrize(
    ("further", "first"),
    [
        ([], step("scale", [1, 1, 0.5])),
        ([link(step("identity"), "own", TO_LABELS)], step("scale", [1, 1, 0.5])),
        ([link(HALF, "own", TO_LABELS)], SCALE),
        ([link(HALF, TO_LABELS, "own")], step("scale", [1, 2, 1])),
    ],
)
def test_labels_stay_on_their_image_and_are_cropped_with_it(further, first):
    source = image(first=SCALE, further=further)
    group(source / "labels", labels=["cells"])
    image(source / "labels/cells", first, values=LABELS[:, ::2, ::2], **{"image-label": {}})
    assert pl.open(source / "labels/cells/s0")._node.spec.is_categorical
    assert saved(source, ome_version="0.4") == ("cyx", [0.5, 0.25], [0, 0], ())
    assert grid("out.ome.zarr/labels/cells") == ("cyx", [1, 0.5], [0, 0])
    pl.open(source)[:, 4:12, 8:].save("crop.ome.zarr")
    assert grid("crop.ome.zarr") == ("cyx", [0.5, 0.25], [2, 2])
    assert grid("crop.ome.zarr/labels/cells") == ("cyx", [1, 0.5], [2, 2])
    found = levels("crop.ome.zarr/labels/cells")[0].data
    np.testing.assert_array_equal(found, LABELS[:, 4:12:2, 8::2])


@pytest.mark.parametrize(
    "further",
    [
        link(step("rotation", TURN), "own", TO_LABELS),
        link(step("identity"), "own", TO_LABELS | {"name": "world"}),
    ],
)
def test_labels_that_cannot_be_placed_are_named_as_dropped(further):
    source = image(further=[further])
    group(source / "labels", labels=["cells"])
    image(source / "labels/cells", values=LABELS)
    assert saved(source)[-1] == ("the member labels/cells",)


def test_a_series():
    group("in.zarr", **{"bioformats2raw.layout": 3})
    group("in.zarr/OME", series=["0", "1"])
    image("in.zarr/0"), image("in.zarr/1", SCALE)
    pl.open("in.zarr").save("out.ome.zarr")
    assert validated("out.ome.zarr", "BioFormats2Raw").image_paths == ["0", "1"]
    assert ome_attributes("out.ome.zarr/OME") == {"version": "0.5", "series": ["0", "1"]}
    assert [grid(f"out.ome.zarr/{n}")[2] for n in "01"] == [[3, -2], [0, 0]]


def test_a_scene_lists_its_images_and_is_named_as_dropped():
    steps = [link(SHIFT, {"name": "own", "path": name}, "stage") for name in ("left", "right")]
    scene = {"coordinateSystems": [{"name": "stage", "axes": MICRONS}], STEPS: steps}
    group("in.zarr", scene=scene)
    image("in.zarr/left"), image("in.zarr/right")
    with pytest.raises(pl.PipelineError, match=r"is a scene.*left, right.*in\.zarr/left"):
        pl.open("in.zarr")
    *found, (dropped,) = saved("in.zarr/left")
    assert found == ["cyx", [0.5, 0.25], [3, -2]] and "scene" in dropped


def test_a_scene_in_a_well_is_named_as_dropped():
    plate("in.zarr", {"A/1/0": IMAGE[0]}, "0.5")
    edit("in.zarr/A/1", lambda stated: stated.update(version="0.6", scene={STEPS: []}))
    (dropped,) = pl.open("in.zarr").save("out.ome.zarr").dropped
    assert "scene" in dropped and ome_attributes("out.ome.zarr/A/1").keys() == {"version", "well"}


def cut_short(file, share=0.5):
    whole = Path(file).read_bytes()
    Path(file).write_bytes(whole[: int(len(whole) * share)])


@pytest.mark.parametrize(
    ("file", "opened", "message"),
    [
        ("zarr.json", "", r"Cannot open .*in\.zarr as Zarr"),
        ("zarr.json", "s0", r"in\.zarr/zarr\.json is damaged"),
        ("s0/zarr.json", "", r"Cannot open .*in\.zarr/s0 as Zarr"),
        ("s0/c/0/0/0", "", r"Cannot read .*s0.*c/0/0/0"),
        ("labels/zarr.json", "", r"labels/zarr\.json is damaged"),
        ("labels/cells/zarr.json", "", r"cells/zarr\.json is damaged"),
        ("labels/cells/s0/zarr.json", "", r"cells/s0/zarr\.json is damaged"),
    ],
)
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_file_that_is_cut_short_gets_one_clear_error(file, opened, message, share):
    source = image()
    group(source / "labels", labels=["cells"])
    image(source / "labels/cells", values=LABELS)
    cut_short(source / file, share)
    with pytest.raises(pl.PipelineError, match=message):
        pl.open(source / opened).save("out.ome.zarr")
    assert not Path("out.ome.zarr").exists()


def test_a_well_that_is_cut_short_is_not_left_out():
    plate("in.zarr", {"A/1/0": IMAGE[0], "A/2/0": IMAGE[1]})
    cut_short("in.zarr/A/2/.zattrs")
    with pytest.raises(pl.PipelineError, match=r"A/2/\.zattrs is damaged"):
        pl.open("in.zarr")
