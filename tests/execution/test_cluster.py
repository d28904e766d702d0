"""Jobs on a real cluster of two worker processes.

A cluster takes seconds to start, so any test that only needs some cluster belongs here.
"""

import os
import shutil
import time

import generate
import numpy as np
import psutil
import pytest
import zarr
from generate import load, store
from images import by_gdal, geotiff, plate
from keys import tls_flags
from reference import assert_right, assert_same_bits

import pipeline as pl
from pipeline.clusters.admission import Admission
from pipeline.execution.schedulers import DaskCluster


def test_the_cluster_is_of_the_kind_that_was_asked_for(client, request):
    device = request.node.callspec.params["client"]
    kind = {"cpu": "LocalCluster", "gpu": "LocalCUDACluster"}[device]
    assert (type(client.cluster).__name__, len(client.nthreads())) == (kind, 2)
    assert pl.open(np.zeros(3)).plan().device == device


def test_every_port_is_on_loopback(client):
    import urllib.request

    processes = map(psutil.Process, [os.getpid(), *client.run(os.getpid).values()])
    listening = [c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert len(listening) >= 6
    assert {address.ip for address in listening} == {"127.0.0.1"}
    pytest.importorskip("bokeh")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"bokeh" in direct.open(client.dashboard_link).read().lower()


def test_a_last_chunk_thinner_than_the_halo(client, tmp_path):
    image = generate.image((66, 66))
    source = store(tmp_path / "in.zarr", image, chunks=(16, 16))
    report = pl.open(source).uniform(9).save(tmp_path / "out.zarr", tile=16)
    assert (report.tiles, report.workers) == (16, 2)
    assert_right(load(tmp_path / "out.zarr"), image, [{"uniform": {"size": 9}}], "yx")


@pytest.mark.parametrize("layout", [{"chunks": 4}, {"shards": 4}, {"chunks": 1, "shards": 4}])
def test_each_file_has_one_writer(client, layout, tmp_path):
    image = generate.image((10, 10))
    source = store(tmp_path / "in.zarr", image, chunks=(2, 2))
    report = pl.open(source).uniform(3).save(tmp_path / "out.zarr", tile=2, **layout)
    result = zarr.open_array(tmp_path / "out.zarr", mode="r")
    assert (result.shards or result.chunks, report.tiles) == ((4, 4), 9)
    assert_right(result[...], image, [{"uniform": {"size": 3}}], "yx")


def test_workers_and_routes_give_the_same_bits(client, tmp_path):
    values = generate.image((2, 18, 40, 45), "uint16")
    source = store(tmp_path / "in.zarr", values, chunks=(1, 9, 10, 15))
    image = pl.open(source, axes="czyx").gaussian(1, mode="wrap").uniform(4).linear(2, channels=1)
    steps = ["gaussian:sigma=1,mode=wrap", "uniform:size=4", "linear:scale=2,channels=1"]
    device = image.plan().device
    whole = pl.apply(values, steps, axes="czyx", device=device)
    report = image.save(tmp_path / "out.zarr", tile=(1, 9, 20, 15))
    assert_same_bits(load(tmp_path / "out.zarr"), whole)
    assert_same_bits(image.compute(tile=(2, 6, 40, 23)), whole)
    assert_same_bits(image.to_dask().compute(), whole)
    unclipped = pl.apply(values, steps, axes="czyx", dtype="float32", device=device)
    assert report.clipped == (unclipped >= 65535.5).sum() > 0


def test_halos_between_workers(client, tmp_path):
    values = generate.image((40, 30, 30), "uint16")
    image = pl.open(store(tmp_path / "in.zarr", values, chunks=(5, 10, 10))).uniform(3)
    plan = image.plan(tile=10, route="overlap")
    report = image.save(tmp_path / "out.zarr", tile=10, route="overlap")
    assert report.decodes == 1
    whole = pl.apply(values, "uniform:size=3", device=plan.device)
    assert_same_bits(load(tmp_path / "out.zarr"), whole)


def test_the_work_is_done_by_the_workers(client):
    import dask.array as da

    pids = da.zeros(8, chunks=2).map_blocks(lambda block: block + os.getpid())
    assert set(pl.open(pids).linear().compute()) <= set(client.run(os.getpid).values())


def test_an_array_in_memory_goes_to_the_workers_without_a_warning(client, recwarn):
    assert pl.open(np.ones((2000, 2000))).linear(2).compute(tile=(1000, 2000)).min() == 2
    assert not [str(warning.message) for warning in recwarn]


def test_a_relative_path_means_the_clients_folder(client, tmp_path, monkeypatch):
    image = generate.image((8, 8))
    monkeypatch.chdir(tmp_path)
    pl.open(store("in.zarr", image)).save("out.zarr")
    assert_same_bits(load(tmp_path / "out.zarr"), image)


def test_the_cluster_goes_on_after_a_stopped_job_and_can_resume_it(client, tmp_path):
    image = generate.image((64, 64))
    source, out = store(tmp_path / "in.zarr", image, chunks=(8, 8)), tmp_path / "out.zarr"
    generate.stopped(pl.open(source).uniform(3), out, 0.25, tile=8)
    assert_same_bits(pl.open(source).compute(), image)
    assert pl.open(source).uniform(3).save(out, resume=True, tile=16).resumed == 0.25
    assert_same_bits(load(out), pl.open(source).uniform(3).compute())

    (source / "c/5/5").write_bytes(b"damaged")
    with pytest.raises(pl.PipelineError, match=r"Cannot read .*c/5/5"):
        pl.open(source).uniform(3).save(out, tile=8, overwrite=True)


def test_the_command_joins_a_running_scheduler(client, cli):
    image = generate.image((8, 8))
    store("in.zarr", image)
    words = "run", "in.zarr", "out.zarr", "--cluster", client.scheduler.address
    assert "needs --tls-ca-file" in cli(*words)[2]
    status, out, _ = cli(*words, *tls_flags(client.security))
    assert status == 0 and "2 workers" in out
    assert_same_bits(load("out.zarr"), image)
    assert len(client.nthreads()) == 2


def test_giving_up_one_result_spoils_no_other(client):
    """Dask fetches all finished results in one request, which a cancellation must not break."""
    from dask.task_spec import Task

    resources = pl.open(np.zeros(3)).plan()._resources
    cluster = DaskCluster(client, resources, Admission.of([], None, resources))
    for turn in range(60):
        keys = [("one", turn, number) for number in range(2)]
        cluster.submit({key: Task(key, int, 1) for key in keys}, keys, resources.names[:1])
        client.gather([cluster._futures[key] for key in keys])
        dropped, kept = map(cluster.fetch, keys)
        time.sleep(turn * 2e-5)
        dropped.cancel()
        cluster.release(keys[:1])
        assert kept.result(30) == 1
    cluster.close()


def test_a_slice_and_a_preview(client, tmp_path, out):
    volume = generate.image((12, 40, 50), "uint16")
    image = pl.open(store(tmp_path / "in.zarr", volume, chunks=(4, 10, 10))).gaussian(1)
    image[2:, 7:].save(out, tile=1)
    assert_same_bits(load(out), image.compute()[2:, 7:])
    assert_same_bits(image.preview(z=3).after, image.compute()[3])


def test_an_image_with_holes_is_filtered_and_verified(client, cli):
    image, valid = generate.holed((40, 90), "int16")
    steps = [{"median": {"size": 3}}, {"gaussian": {"sigma": 1, "mode": "wrap"}}]
    lazy = pl.open(store("in.zarr", image, chunks=(10, 10)), nodata=-9999)
    lazy.median(3).gaussian(1, mode="wrap").save("out.zarr", tile=20, route="overlap")
    assert_right(load("out.zarr"), image, steps, "yx", valid, -9999)
    assert cli("verify", "out.zarr")[0] == 0


def test_a_geotiff(client, tmp_path):
    bands, out = generate.image((3, 70, 90), "uint8"), tmp_path / "out.tif"
    source = geotiff(tmp_path / "in.tif", bands, compress="lzw", nodata=0, blockysize=4)
    pl.open(source).gaussian(1).save(out, chunks=16, tile=32, route="overlap")
    assert_right(by_gdal(out)[0], bands, [{"gaussian": {"sigma": 1}}], "cyx", bands != 0, 0)


def test_a_zipped_plate(client, tmp_path):
    out, keys = tmp_path / "out.ome.zarr", ["A/1/0", "A/1/1", "B/2/0"]
    fields = {key: generate.image((30, 40), "uint8", seed) for seed, key in enumerate(keys)}
    source = shutil.make_archive(tmp_path / "in", "zip", plate(tmp_path / "in.zarr", fields))
    pl.open(source).median(3).save(out, tile=16)
    for key, values in fields.items():
        assert_right(load(out / key / "0"), values, [{"median": {"size": 3}}], "yx")
        means = load(out / key / "0").reshape(15, 2, 20, 2).mean(axis=(1, 3))
        np.testing.assert_array_equal(load(out / key / "1"), np.rint(means))


def test_the_scheduler_gets_the_graph_of_map_overlap_and_places_its_tasks(client, tmp_path, out):
    from dask.utils import key_split

    image = pl.open(store(tmp_path / "in.zarr", generate.image((400, 16)), chunks=(8, 16)))
    edges, pins = set(), set()

    def look(*_):
        for task in list(client.cluster.scheduler.tasks.values()):
            edges.update((key_split(d.key), key_split(task.key)) for d in list(task.dependencies))
            pins.update(task.worker_restrictions or ())

    report = image.uniform(3).save(out, tile=(8, 16), route="overlap", progress=look)
    assert edges == {("read", "getitem"), ("getitem", "overlap-uniform-and-write")}
    assert not pins and report.decodes == 1


@pytest.mark.parametrize("kind", ["persisted", "shuffled", "with a mean"])
def test_dask_arrays_whose_blocks_share_tasks(client, kind, out):
    import dask.array as da

    values = generate.image((60, 40), "float64")
    lazy = da.from_array(values, (60, 5))
    lazy = {
        "persisted": lazy.persist,
        "shuffled": lambda: lazy.rechunk((6, 40), method="p2p"),
        "with a mean": lambda: lazy - lazy.mean(),
    }[kind]()
    pl.open(lazy).uniform(3).save(out, tile=1)
    assert_right(load(out), lazy.compute(), [{"uniform": {"size": 3}}], "yx")
