import errno
import os
import signal
import types
import uuid
from pathlib import Path

import dask
import object_store
import pytest
from hardware import why_no_gpu
from paths import ROOT
from ports import CLOSED

import pipeline as pl
from pipeline.execution.cpu import Cpu
from pipeline.outputs import found_values
from pipeline.storage import many_files

# Importing these would put a stand-in for NVML in the place of the real one.
collect_ignore = ["helpers/stand_in_driver"]

# The processes that tests start can import the helpers too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), str(ROOT / "tests" / "helpers")])
)

# No test, and no process that one starts, may reach a real store or look for real credentials.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ENDPOINT_URL=f"http://{CLOSED}",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    # GDAL has its own settings for the endpoint and for the instance metadata service.
    AWS_S3_ENDPOINT=CLOSED,
    CPL_AWS_EC2_API_ROOT_URL=f"http://{CLOSED}",
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(f"needs a GPU: {why_no_gpu()}")


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(request):
    """Make `os.fsync` only check its descriptor, since quick tests call it many thousand times.

    Only a power cut could show the difference. The calls are still made, so a test can watch them.
    Slow tests, and the processes that any test starts, keep the real function.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("slow"):
            patch.setattr(os, "fsync", os.fstat)
            patch.setattr(many_files, "_sync", lambda files, *_: errno.EBADF * (files < 0))
        yield


@pytest.fixture(autouse=True, scope="module")
def without_a_closed_client():
    """Dask keeps asking for a client if two were not closed in the reverse order of their start."""
    yield
    dask.config.config.pop("scheduler", None)


@pytest.fixture(autouse=True)
def whole_tiles_only(request):
    """Count progress by whole tiles, so that a test can stop a job after a known number of them.

    A test of the progress within tiles is marked `within_tiles`.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("within_tiles"):
            silent = types.SimpleNamespace(answers=lambda: None)
            patch.setattr("pipeline.execution.runner.Poll", lambda *_: silent)
        yield


@pytest.fixture(autouse=True)
def without_earlier_statistics(monkeypatch, tmp_path_factory):
    """Keep the statistics that a test finds out of other tests, and of the user's cache folder."""
    folder = tmp_path_factory.getbasetemp() / "cache" / uuid.uuid4().hex
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: folder)
    found_values._recent.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def device_class(device):
    return Cpu if device == "cpu" else pytest.importorskip("pipeline.execution.gpu").Gpu


@pytest.fixture
def interruptible():
    """A test run that was started in the background would ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def work(tmp_path):
    return tmp_path / ".out.zarr.partial"


@pytest.fixture
def samples():
    """A folder of public sample images, which are not part of the repository."""
    folder = Path(os.environ.get("PIPELINE_SAMPLES", ROOT.parent / "shared" / "samples"))
    if not folder.is_dir():
        pytest.skip("needs the sample images: set PIPELINE_SAMPLES to their folder")
    return folder


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def client(request):
    """A real cluster of two worker processes, which is current for the rest of the module."""
    extra = {"workers_per_gpu": 2} if request.param == "gpu" else {}
    with pl.cluster(device=request.param, workers=2, threads_per_worker=2, **extra) as client:
        yield client


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capfd, monkeypatch, in_an_empty_folder):
    """Run a command in an empty folder, and return its exit status, output and error output."""
    from pipeline.cli import main

    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run


@pytest.fixture(scope="module")
def s3():
    """An S3 server on loopback, to which s3:// leads for the rest of the module."""
    with object_store.running() as server:
        yield server


@pytest.fixture
def bucket(s3):
    """The URL of a new, empty bucket."""
    s3.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"
