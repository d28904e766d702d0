"""NIfTI, against nibabel, and gzipped files."""

import gzip
from pathlib import Path

import generate
import input_formats
import numpy as np
import pytest
import zarr
from input_formats import assert_reads, info, transforms
from peaks import peak_of
from web_server import serving

import pipeline as pl
from pipeline.formats import open_source
from pipeline.formats.source import UNUSABLE_POSITION
from pipeline.formats.volumes import gzipped

nibabel = pytest.importorskip("nibabel")
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

VOLUME = generate.image((12, 20, 30), "int16")
AFFINE = np.array([[0.3, 0, 0, -6], [0, 0.5, 0, 1], [0, 0, 2, 5], [0, 0, 0, 1]])
SCANS = Path(nibabel.__file__).parent / "tests" / "data"


def made(pixels=VOLUME, affine=AFFINE, kind=nibabel.Nifti1Image, order="<"):
    header = kind.header_class(endianness=order)
    image = kind(pixels.T, affine, header, dtype=pixels.dtype)
    image.header.set_xyzt_units("mm", "msec")
    return image


def written(path="in.nii", **options):
    made(**options).to_filename(path)
    return path


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        *((f"Nifti{n}Image", path) for n in "12" for path in ("in.nii", "in.nii.gz")),
        ("Nifti1Pair", "in.hdr"),
        ("Nifti2Pair", "in.hdr.gz"),
    ],
)
def test_pixels_are_those_of_nibabel(kind, path, order):
    for pixels in (VOLUME, VOLUME[0].astype("f4"), VOLUME.reshape(2, 3, 2, 20, 30).astype("u1")):
        written(path, pixels=pixels, kind=getattr(nibabel, kind), order=order)
        assert_reads(path, nibabel.load(path).dataobj.get_unscaled().T)
    assert pl.open(path).axes == "ctzyx"


@pytest.mark.parametrize(
    "name", ["anatomical.nii", "functional.nii", "example4d.nii.gz", "example_nifti2.nii.gz"]
)
def test_the_scans_that_come_with_nibabel(cli, name):
    if not (SCANS / name).exists():
        pytest.skip("nibabel is installed without its test data")
    scan, facts = nibabel.load(SCANS / name), info(cli, SCANS / name)
    assert_reads(SCANS / name, scan.dataobj.get_unscaled().T)
    assert facts["spacing"][-3:] == pytest.approx(scan.header.get_zooms()[2::-1])
    stated = open_source(SCANS / name).layout.attributes
    assert stated["nifti_affine"] == scan.affine.tolist()
    scaling = stated.get("scale_factor", 1), stated.get("add_offset", 0)
    assert scaling == (scan.dataobj.slope, scan.dataobj.inter)


def test_a_conversion_keeps_the_calibration():
    image = made(np.stack([VOLUME] * 2))
    image.header.set_zooms((0.3, 0.5, 2, 1500))
    image.to_filename("in.nii")
    assert pl.open("in.nii").save("out.ome.zarr", device="cpu").dropped == ()
    assert transforms("out.ome.zarr") == ([1.5, 2, 0.5, 0.3], pytest.approx([0, 5, 1, -6]))


@pytest.mark.parametrize("columns", [[0, 1, 2, 3], [2, 0, 1, 3]])
@pytest.mark.parametrize("suffix", [".zarr", ".ome.zarr"])
def test_an_affine_that_flips_or_turns_is_kept_and_follows_slices(columns, suffix):
    path = written(affine=(AFFINE * [-1, 1, 1, 1])[:, columns])
    expected = nibabel.load(path)
    for name in ("once" + suffix, "twice" + suffix):
        pl.open(path)[2:, 3:, 5:].save(path := name, device="cpu")
        expected = expected.slicer[5:, 3:, 2:]
        stored = zarr.open_array(f"{name}/0" if "ome" in suffix else name)
        np.testing.assert_allclose(stored.attrs["nifti_affine"], expected.affine)
    assert "nifti_affine" in str(pl.open(path)[0].save("plane.zarr", device="cpu").dropped)


def test_a_flipped_image_gets_no_position():
    image = pl.open(written(affine=AFFINE * [-1, 1, 1, 1]))
    assert UNUSABLE_POSITION in image[2:].save("o.ome.zarr", device="cpu").dropped
    assert transforms("o.ome.zarr") == ([2, 0.5, 0.3], None)


@pytest.mark.parametrize("pixdim", [(0, 0.3, 0.5, 2), (1, -0.3, 0.5, 2)])
def test_a_quaternion_with_no_handedness_or_a_negative_size_reads_as_in_nibabel(pixdim):
    header = nibabel.load(written()).header
    header["qform_code"], header["sform_code"], header["pixdim"][:4] = 1, 0, pixdim
    with Path("in.nii").open("r+b") as file:
        file.write(header.binaryblock)
    np.testing.assert_allclose(nibabel.load("in.nii").affine, AFFINE)
    assert open_source("in.nii").metadata.position == pytest.approx((2.5, 2, -20))


def test_a_file_that_ends_before_its_signature():
    Path("in.nii").write_bytes(Path(written()).read_bytes()[:300])
    with pytest.raises(ValueError, match=r"named like NIfTI.*cut short"):
        pl.open("in.nii")


def test_the_scans_of_a_stack_share_their_affine():
    for name in ("t1.nii", "t2.nii"):
        written(name, affine=AFFINE * [-1, 1, 1, 1])
    assert open_source("t*.nii").layout.attributes["nifti_affine"][0][0] == pytest.approx(-0.3)
    written("t2.nii")
    with pytest.raises(ValueError, match="differ in their affine"):
        pl.open("t*.nii")


def test_slope_and_intercept_stay_beside_the_stored_values():
    image = made()
    image.header.set_slope_inter(0.5, -1024)
    image.to_filename("in.nii")
    pl.open("in.nii").save("out.zarr", device="cpu")
    output = zarr.open_array("out.zarr")
    values = output[...] * output.attrs["scale_factor"] + output.attrs["add_offset"]
    np.testing.assert_array_equal(values, nibabel.load("in.nii").get_fdata().T)


def test_labels_colour_and_unknown_units(cli):
    image = made()
    image.header.set_intent("label")
    image.header.set_xyzt_units()
    image.to_filename("in.nii")
    facts = info(cli, "in.nii")
    assert facts["categorical"] and facts["units"] == ["millimeter"] * 3
    assert "states no unit" in facts["notes"][0]
    colour = generate.image((4, 5, 6, 3), "uint8")
    assert_reads(written(pixels=colour.view([(n, "u1") for n in "RGB"])[..., 0]), colour)
    assert pl.open("in.nii").axes == "zyxc"
    with pytest.raises(TypeError, match="complex64"):
        pl.open(written(pixels=VOLUME.astype("complex64")))


@pytest.mark.parametrize("path", ["in.nii", "in.nii.gz"])
def test_a_file_that_is_cut_short(path):
    input_formats.assert_cut_short_is_refused(written(path))


def test_a_damaged_gzip_stream_is_an_error_in_any_part():
    data = bytearray(gzip.compress(Path(written()).read_bytes(), 0))
    data[-100] ^= 1
    Path("in.nii.gz").write_bytes(data)
    with pytest.raises(pl.PipelineError, match=r"in\.nii\.gz.*incorrect data check"):
        pl.open("in.nii.gz")[:1].compute(device="cpu")


def test_a_gzipped_file_is_read_in_linear_time_and_little_memory(monkeypatch):
    pixels = np.resize(VOLUME, (64, 500, 500))
    data, decoded, take = Path(written(pixels=pixels)).read_bytes(), [], gzipped._Content.take
    streams = (gzip.compress(data[at : at + 5**10], 1) for at in range(0, len(data), 5**10))
    Path("in.nii.gz").write_bytes(b"".join(streams) + bytes(9))

    def counted(content, most):
        decoded.append(len(piece := take(content, most)))
        return piece

    monkeypatch.setattr(gzipped._Content, "take", counted)
    reader, out = open_source("in.nii.gz").reader, np.empty_like(pixels[:4])

    def read_backwards():
        for z in range(60, -1, -4):
            reader.read((range(z, z + 4), range(500), range(500)), out)
            assert (out == pixels[z : z + 4]).all()

    peak, error = peak_of(read_backwards)
    assert not error and peak < pixels.nbytes / 2 and sum(decoded) < 2.6 * pixels.nbytes


def test_on_a_web_server():
    with serving(Path.cwd()) as server:
        assert_reads(f"{server.url}/{written('in.nii.gz')}", VOLUME)


def test_a_missing_library(monkeypatch):
    input_formats.assert_names_its_extra(monkeypatch, written("in.nii.gz"), "nibabel", "nifti")


@pytest.mark.slow
def test_jobs(cli):
    input_formats.assert_jobs_work(cli, written("in.nii.gz"), VOLUME)
