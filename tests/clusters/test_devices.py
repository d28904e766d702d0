"""Finding GPUs, starting clusters, and saying why a GPU is not in use."""

import os

import generate
import numpy as np
import psutil
import pytest
from distributed import Client
from hardware import why_no_gpu
from keys import assert_needs_its_keys
from processes import python
from reference import assert_right

import pipeline as pl
from pipeline.clusters import gpus, lifecycle

LOOPBACK = {"protocol": "tcp://", "host": "127.0.0.1"}


@pytest.fixture
def two_absent_gpus(monkeypatch):
    """dask-cuda's own test switch starts real workers for GPUs that are not there."""
    pytest.importorskip("dask_cuda", reason="needs the cu12 or cu13 extra")
    if not why_no_gpu():
        pytest.skip("needs a machine with no GPU")
    monkeypatch.setenv("DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC", "1")
    monkeypatch.setattr(lifecycle, "_gpu_entries", lambda: ["0", "1"])


def test_a_local_cuda_cluster_has_a_worker_for_each_gpu(two_absent_gpus):
    image = generate.image((40, 40))
    cluster = lifecycle.gpu_cluster(["0", "1"], None, 1, {"device_memory_limit": None})
    with cluster, Client(cluster) as client:
        assert type(cluster).__name__ == "LocalCUDACluster"
        seen = client.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        assert sorted(seen.values()) == ["0,1", "1,0"]
        assert_needs_its_keys(client)
        blurred = pl.open(image).gaussian(1)
        assert_right(blurred.compute(tile=10), image, [{"gaussian": {"sigma": 1}}], "yx")
        with pytest.raises(RuntimeError, match="Cannot use a GPU"):
            blurred.compute(device="gpu")


@pytest.mark.slow
def test_several_workers_can_share_each_gpu(two_absent_gpus):
    cluster = lifecycle.gpu_cluster(["0", "1"], 3, 2, {"device_memory_limit": None})
    with cluster, Client(cluster) as client:
        seen = client.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    assert sorted(seen.values()) == ["0,1", "0,1", "1,0"]


@pytest.mark.slow
def test_workers_whose_gpu_fails_the_probe_are_not_used(two_absent_gpus):
    with pytest.raises(pl.PipelineError, match="Cannot use a GPU"):
        pl.cluster(device="gpu", device_memory_limit=None)
    with pl.cluster(device_memory_limit=None) as client:
        assert type(client.cluster).__name__ == "LocalCluster"
        assert why_no_gpu() in str(pl.open(np.zeros(3)).plan())


def test_closing_the_client_stops_its_workers():
    with pl.cluster(device="cpu", workers=1) as client:
        (worker,) = map(psutil.Process, client.run(os.getpid).values())
    assert psutil.wait_procs([worker], timeout=10)[1] == []


def test_the_users_own_client_is_used():
    with Client(processes=False, n_workers=3, dashboard_address="127.0.0.1:0", **LOOPBACK):
        assert pl.open(np.zeros(3)).plan(device="cpu")._resources.workers == 3
        assert pl.open(np.ones(9)).uniform(3).compute(tile=3, device="cpu").sum() == 9


def test_a_hidden_or_absent_gpu_is_explained():
    reason = why_no_gpu() or "hides every GPU"
    doctor = python("-m", "pipeline", "doctor", CUDA_VISIBLE_DEVICES="")
    assert doctor.returncode == 0
    assert all(part in doctor.stdout for part in ("cpu, because", reason, "zarr 3.", "of memory"))
    code = "import pipeline as pl, numpy; pl.apply(numpy.ones(3), [], device='gpu')"
    assert reason in python("-c", code, CUDA_VISIBLE_DEVICES="").stderr


@pytest.mark.slow
def test_a_script_without_a_main_guard_fails_and_says_why(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import pipeline as pl\npl.cluster(device='cpu', workers=1)\n")
    result = python(script)
    assert result.returncode == 1
    assert "pl.cluster() must be called under" in result.stderr


@pytest.mark.gpu
def test_doctor_names_the_gpu(cli):
    status, out, _ = cli("doctor")
    assert status == 0 and "a test kernel ran" in out
    assert next(iter(gpus.visible().values())).name in out


@pytest.mark.gpu
def test_the_client_makes_no_cuda_context(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import numpy, pipeline as pl\n"
        "from cuda.bindings import driver\n"
        "if __name__ == '__main__':\n"
        "    with pl.cluster(device='gpu'):\n"
        "        pl.open(numpy.ones(9)).uniform(3).compute(device='gpu')\n"
        "        driver.cuInit(0)\n"
        "        print('active', driver.cuDevicePrimaryCtxGetState(0)[2])\n"
    )
    result = python(script)
    assert "active 0" in result.stdout, result.stderr
