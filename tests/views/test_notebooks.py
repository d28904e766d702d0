"""The notebooks run in a real kernel, where a job shows its progress and can be interrupted."""

import shutil
import time

import pytest
from jupyter_kernel import running_kernel
from paths import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_without_a_complaint(path, tmp_path):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    shutil.copytree(path.parent, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("out"))
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    resources = {"metadata": {"path": tmp_path}}
    nbclient.NotebookClient(notebook, timeout=240, resources=resources).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any({"image/png", "text/html"} & output.get("data", {}).keys() for output in outputs)


@pytest.fixture
def kernel(tmp_path):
    with running_kernel(tmp_path) as (manager, run):
        yield manager, run
        run("client.close()")


START = """
import os, time, numpy as np, pipeline as pl
values = np.arange(200 * 200, dtype="float32").reshape(200, 200)
pl.open(values).save("in.zarr", chunks=10, progress=False)
from distributed import Client
client = {}
workers = set(client.nthreads())

def slowly(block):
    time.sleep(0.2)
    return block + 1

image = pl.open("in.zarr").map(slowly, halo=1)
"""
AFTERWARDS = """
deadline = time.monotonic() + 20
while any(client.processing().values()) or client.who_has():
    assert time.monotonic() < deadline, (client.processing(), client.who_has())
assert set(client.nthreads()) == workers and not os.path.exists("out.zarr")
assert 0 < image.save("out.zarr", tile=50, resume=True).resumed < 1, "not resumed"
assert (pl.open("out.zarr").compute(progress=False) == values + 1).all()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "cluster",
    [
        "pl.cluster(workers=1, threads_per_worker=2)",
        "Client(n_workers=1, threads_per_worker=2, dashboard_address='127.0.0.1:0')",
    ],
    ids=["ours", "the user's"],
)
def test_interrupting_a_cell_stops_its_job_and_no_more(kernel, cluster):
    manager, run = kernel
    assert run(START.format(cluster)) == ("", [])
    asked = []

    def interrupt(text):
        if " 2%" in text and not asked:
            asked.append(time.monotonic())
            manager.interrupt_kernel()

    error, shown = run('image.save("out.zarr", tile=10)', interrupt)
    assert error == "KeyboardInterrupt" and "stopped at" in shown[-1] and "<progress" in shown[0]
    error, shown = run(AFTERWARDS)
    assert error == "" and "100%, done in" in shown[-1]
