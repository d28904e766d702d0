"""Symbolic links, and files in the place of the work folder, never cost the user data."""

import os
import shutil

import generate
import pytest
from generate import load, snapshot, store
from reference import assert_same_bits

import pipeline as pl

IMAGE = generate.image((40, 60), "uint16")


@pytest.fixture
def source(tmp_path):
    return store(tmp_path / "in.zarr", IMAGE, chunks=(10, 10))


def link_to_the_input(work, source):
    work.symlink_to(source)


def links_within(work, source):
    work.mkdir()
    (work / "lock").touch()
    (work / "array").symlink_to(source)


def somebodys_files(work, source):
    (work / "array").mkdir(parents=True)
    (work / "array/thesis.tex").write_text("years of work")


@pytest.mark.parametrize("make", [link_to_the_input, links_within, somebodys_files])
@pytest.mark.parametrize("option", ["overwrite", "resume"])
def test_what_stands_where_the_work_would_go_is_left_alone(source, out, make, option, tmp_path):
    make(tmp_path / ".out.zarr.partial", source)
    before = snapshot(tmp_path)
    with pytest.raises(pl.PipelineError, match="work"):
        pl.open(source).save(out, **{option: True})
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("linked", ["c", "c/1/1"])
def test_an_input_that_links_into_the_output_keeps_its_pixels(source, out, linked, tmp_path):
    store(out, IMAGE, chunks=(10, 10))
    (source / linked).rename(tmp_path / "away")
    (source / linked).symlink_to(out / linked)
    with pytest.raises(ValueError, match="holds the input"):
        pl.open(source).linear(2).save(out, overwrite=True)
    assert_same_bits(load(source), IMAGE)


def test_so_does_one_whose_links_only_pass_through_it(source, out, tmp_path):
    shutil.copytree(source, out, copy_function=os.symlink)
    view = shutil.copytree(out, tmp_path / "view.zarr", copy_function=os.symlink)
    with pytest.raises(ValueError, match="holds the input"):
        pl.open(view).linear(2).save(out, overwrite=True)
    assert_same_bits(load(view), IMAGE)
    pl.open(view).save(store(tmp_path / "other.zarr", IMAGE), overwrite=True)


def test_an_output_that_is_a_link_is_written_where_that_leads(source, out, tmp_path):
    out.symlink_to(store(tmp_path / "large disk/a.zarr", IMAGE[:3]))
    pl.open(source).save(out, overwrite=True)
    assert out.is_symlink()
    assert_same_bits(load(tmp_path / "large disk/a.zarr"), IMAGE)
