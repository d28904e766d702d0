"""N5 datasets and groups, which tensorstore writes."""

import json
import shutil
import struct
from pathlib import Path

import generate
import input_formats
import pytest
from input_formats import assert_reads, info, transforms
from web_server import serving

import pipeline as pl

tensorstore = pytest.importorskip("tensorstore")
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

VOLUME = generate.image((12, 20, 30), "uint16")
COMPRESSIONS = [
    {"type": "raw"},
    {"type": "gzip"},
    {"type": "gzip", "useZlib": True},
    {"type": "bzip2"},
    {"type": "xz"},
    {"type": "zstd"},
    {"type": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1},
]


def created(path, pixels=VOLUME, compression=COMPRESSIONS[1], **attributes):
    """Create a dataset, and return it with the axes in our order."""
    stated = {"dimensions": pixels.shape[::-1], "blockSize": [16, 8, 5, 1][: pixels.ndim]}
    stated |= {"dataType": pixels.dtype.name, "compression": compression}
    spec = {"driver": "n5", "kvstore": Path(path).absolute().as_uri() + "/"}
    return tensorstore.open(spec | {"metadata": stated | attributes}, create=True).result().T


def written(path="in.n5/raw", pixels=VOLUME, **options):
    created(path, pixels, **options).write(pixels).result()
    return path


@pytest.mark.parametrize("compression", COMPRESSIONS, ids=str)
def test_every_compression_reads_as_in_tensorstore(compression):
    for dtype in ("uint8", "int16", "uint64", "float32"):
        dataset = created(f"in.n5/{dtype}", VOLUME.astype(dtype), compression)
        dataset[6:, :11].write(VOLUME[6:, :11].astype(dtype)).result()  # leaves blocks absent
        assert_reads(f"in.n5/{dtype}", dataset.read().result())


def test_blocks_at_the_edge_may_be_small_as_java_writes_them():
    dataset = created("in.n5/raw", compression={"type": "raw"})
    Path("in.n5/raw/1/2").mkdir(parents=True)
    for z, block in ((2, VOLUME[10:, 16:, 16:]), (0, VOLUME[:3, 16:18, 16:20])):
        header = struct.pack(">2H3I", 0, 3, *block.shape[::-1])
        Path(f"in.n5/raw/1/2/{z}").write_bytes(header + block.astype(">u2").tobytes())
    assert_reads("in.n5/raw", expected := dataset.read().result())
    assert (expected[10:, 16:, 16:] == VOLUME[10:, 16:, 16:]).all()


@pytest.mark.parametrize("compression", COMPRESSIONS, ids=str)
def test_a_block_that_is_cut_short_is_an_error(compression):
    block = Path(written(compression=compression), "1/2/0")
    for length in (block.stat().st_size - 1, 40, 3, 0):
        block.write_bytes(block.read_bytes()[:length])
        with pytest.raises(pl.PipelineError, match=r"Cannot read in\.n5/raw/1/2/0: "):
            pl.open("in.n5/raw").compute(device="cpu")


def test_attributes_that_are_cut_short_or_name_another_codec():
    file = Path(written(), "attributes.json")
    file.write_text(file.read_text().replace("gzip", "jpeg"))
    with pytest.raises(ValueError, match="compression is jpeg"):
        pl.open("in.n5/raw")
    input_formats.assert_cut_short_is_refused(file, "in.n5/raw")


COSEM = {"axes": ["z", "y", "x"], "scale": [5, 4, 3], "units": ["nm"] * 3, "translate": [10, 0, 6]}


@pytest.mark.parametrize(
    ("stated", "translation"),
    [
        ({"pixelResolution": {"dimensions": [3, 4, 5], "unit": "nm"}}, None),
        ({"resolution": [3, 4, 5], "units": ["nm"] * 3, "offset": [6, 0, 10]}, [10, 0, 6]),
        ({"transform": COSEM}, [10, 0, 6]),
    ],
)
def test_calibration(stated, translation):
    assert pl.open(written(**stated)).save("out.ome.zarr", device="cpu").dropped == ()
    assert transforms("out.ome.zarr") == ([5, 4, 3], translation)


def test_axes_and_units_are_those_of_tensorstore(cli):
    stated = {"axes": list("xyzt"), "resolution": [3, 4, 5, 2], "units": ["nm", "nm", "um", "ms"]}
    dataset, facts = created("a.n5", VOLUME[None], **stated), info(cli, "a.n5")
    assert tuple(facts["axes"]) == dataset.domain.labels
    sizes = [unit.multiplier for unit in dataset.dimension_units]
    assert (facts["interval"], facts["spacing"]) == (sizes[0] / 1000, [None, *sizes[1:]])
    assert info(cli, written(resolution=[3, 4, 5]))["metadata"] == ["the attributes resolution"]


@pytest.mark.parametrize("is_on_group", [True, False])
def test_a_multiscale_group(cli, is_on_group):
    base = {"pixelResolution": {"dimensions": [3, 4, 5], "unit": "nm"}}
    own = {} if is_on_group else base
    written("in.n5/em/s0", **own)
    written(
        "in.n5/em/s1", VOLUME[:, ::2, ::2], **(own and own | {"downsamplingFactors": [2, 2, 1]})
    )
    if is_on_group:
        stated = base | {"scales": [[1, 1, 1], [2, 2, 1]]}
        Path("in.n5/em/attributes.json").write_text(json.dumps(stated))
    assert_reads("in.n5", VOLUME)
    facts = info(cli, "in.n5/em")
    assert (facts["spacing"], facts["levels"]) == ([5, 4, 3], [[12, 20, 30], [12, 10, 15]])
    pl.open("in.n5/em/s1").save("out.ome.zarr", device="cpu")
    assert transforms("out.ome.zarr") == ([5, 8, 6], [0, 2, 1.5])
    written("in.n5/labels/cells")
    with pytest.raises(ValueError, match="holds em, labels/cells"):
        pl.open("in.n5")


def test_in_a_zip_a_bucket_and_on_a_web_server(s3, bucket):
    written("in.n5/s0")
    s3.put("in.n5", f"{bucket}/in.n5", recursive=True)
    assert_reads(f"{bucket}/in.n5", VOLUME)
    assert_reads(shutil.make_archive("all", "zip", ".", "in.n5"), VOLUME)
    with serving(Path.cwd()) as server:
        assert_reads(f"{server.url}/in.n5/s0", VOLUME)
        assert_reads(f"{server.url}/in.n5", VOLUME)


@pytest.mark.slow
def test_jobs(cli):
    written("in.n5/s1", VOLUME[::2])
    input_formats.assert_jobs_work(cli, str(Path(written("in.n5/s0")).parent), VOLUME)


def test_a_changed_block_is_noticed():
    generate.stopped(pl.open(written()), "out.zarr", 0.7, device="cpu", tile=8, chunks=8)
    for block in Path("in.n5/raw").glob("*/*/1"):
        shutil.copy(block.with_name("0"), block)
    with pytest.raises(pl.PipelineError, match="changed"):
        pl.open("in.n5/raw").save("out.zarr", resume=True, device="cpu", chunks=8)
