"""The dashboard during real jobs, with the page at /pipeline in a real browser."""

import gc
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import generate
import pytest
import requests
from dashboard import (
    COLOURS,
    address,
    after_an_update,
    browser_page,
    holding,
    jobs,
    meanwhile,
    shows,
)
from dask.utils import key_split
from distributed import Client, get_task_stream
from generate import store
from processes import dask, until

import pipeline as pl
from pipeline.clusters.workers import list_workers
from pipeline.diagnostics.bottleneck import bottleneck
from pipeline.diagnostics.meter import STAGES
from pipeline.diagnostics.usage import Usage

IMAGE = generate.image((160, 240), "uint16")

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    return pl.open(store(tmp_path / "in.zarr", IMAGE, chunks=(20, 20)))


@pytest.fixture
def page():
    with browser_page() as page:
        yield page


def test_the_page_follows_a_job(client, page, source, tmp_path, monkeypatch):
    pytest.importorskip("bokeh")
    monkeypatch.setattr(Usage, "codecs", "decoded on the CPU, encoded on the GPU")
    gate = tmp_path / "go on"

    def slowly(block):
        time.sleep(0.4 * (not gate.exists()))
        return block

    def share_above(least):
        text = "document.getElementById('share').textContent"
        page.wait_for_function(f"() => parseInt({text}) > {least}")
        return int(page.inner_text("#share")[:-1]), page.evaluate(COLOURS)

    page.goto(address(client))
    page.wait_for_selector("#empty")
    output = tmp_path / "<img src=x onerror=alert(1)>.zarr"
    with ThreadPoolExecutor() as pool:
        job = pool.submit(source.gaussian(1).map(slowly, check=False).save, output, tile=20)
        try:
            early, first = share_above(0)
            later, second = share_above(early)
            assert 0 < first["done"] < second["done"] and first["running"] and later < 100
            assert page.inner_text("#state") == "running" and page.is_hidden("#images")
            shows(page, "#left", re.compile(r"^\d.* s$"))
            assert page.inner_text("#rate").endswith("B/s")
        finally:
            gate.touch()
    report = job.result()
    page.wait_for_selector("#state[data-state=done]")
    assert page.inner_text("#title") == str(output) and not page.query_selector("img")
    assert (
        page.inner_text("#bottleneck") == report.bottleneck and page.inner_text("#share") == "100%"
    )
    assert page.inner_text("#codecs") == "Chunks are decoded on the CPU, encoded on the GPU."
    for name, seconds in report.worker_seconds.items():
        assert f"{seconds['kernel']:.1f} s" in page.inner_text(f'tr[title="{name}"]')
    columns = page.locator("th:visible").all_inner_texts()
    cells = page.locator("tr[title]").first.locator("td:visible").all_inner_texts()
    if report.device == "gpu":
        assert columns == ["worker", "tiles", *STAGES, "GPU memory"] and "B of " in cells[8]
    else:
        assert columns == "worker tiles read kernel encode write".split() and len(cells) == 6
    assert len(report.worker_seconds) == 2 and not page.evaluate(COLOURS)["running"]


def test_the_report_holds_the_figures_of_the_page(client, source, out):
    generate.stopped(source.median(3), out, 0.5, tile=20)
    assert jobs(client)[0]["state"] == "stopped"
    report = source.median(3).save(out, tile=40, resume=True)
    shown = jobs(client)[0]
    assert (shown["state"], shown["share"], shown["tiles"]) == ("done", 1, report.tiles)
    assert shown["map"] == [[1] * 6] * 4
    for name in ("seconds", "bytes_per_second", "bottleneck", "codecs"):
        assert shown[name] == getattr(report, name)
    assert {each["name"]: each["seconds"] for each in shown["workers"]} == report.worker_seconds
    assert set(report.worker_seconds) == set(client.nthreads())
    if report.device == "gpu":
        assert "NVIDIA" in shown["device"] and all(report.gpu_memory.values())
        assert all(0 < used < room for used, room in (w["gpu_memory"] for w in shown["workers"]))
        for worker in list_workers(client).values():  # what Dask's GPU panes draw
            assert worker["metrics"]["gpu-memory-total"] > worker["metrics"]["gpu_memory_used"] > 0
    with pytest.raises(pl.PipelineError):
        source.map(lambda block: 1 / 0, check=False).compute()
    source.preview()
    assert jobs(client)[0]["state"] == "failed"


def test_a_corrupt_chunk_shows_the_reason_and_the_input(client, page, source, out, tmp_path):
    (tmp_path / "in.zarr/c/3/3").write_bytes(b"<b>not a chunk</b>")
    with pytest.raises(pl.PipelineError, match="c/3/3") as raised:
        source.gaussian(1).save(out)
    page.goto(address(client))
    shows(page, "#state", "failed")
    assert page.inner_text("#error") == str(raised.value)
    assert page.inner_text("#input") == f"from {tmp_path / 'in.zarr'}"
    assert page.inner_text("#title") == str(out) and page.inner_text("#left") == "\N{EN DASH}"


def test_the_time_left_is_unknown_before_any_work_is_done(client, page, source, out, tmp_path):
    gate = tmp_path / "go on"
    page.goto(address(client))
    with meanwhile(lambda: source.map(holding(gate), check=False).save(out), gate.touch) as job:
        shows(page, "#title", str(out))
        assert (page.inner_text("#state"), page.inner_text("#left")) == ("running", "unknown")
    job.result()


def test_a_loop_that_may_end_early_has_at_most_so_long_left(client, page, source, out):
    seen = threading.Event()

    def stop_once_seen(done, total):
        if seen.is_set():
            raise KeyboardInterrupt

    image = source.iterate("uniform:size=3", n=10**6, tol=1e-30, depth=1)
    page.goto(address(client))
    with meanwhile(lambda: image.save(out, progress=stop_once_seen), seen.set):
        shows(page, "#left", re.compile(r"^at most \d"))
        shows(page, "#doing", re.compile(r"^sweep \d+ changed"))
    shows(page, "#state", "stopped")


def test_the_keyboard_keeps_its_place_in_the_list_of_jobs(client, page, source, tmp_path):
    for name in ("a.zarr", "b.zarr"):
        source.save(tmp_path / name)
    page.goto(address(client))
    page.locator("#follow").focus()
    for _ in range(2):
        page.keyboard.press("Tab")
    source.save(tmp_path / "c.zarr")
    shows(page, "#title", str(tmp_path / "c.zarr"))
    page.keyboard.press("Enter")
    shows(page, "#title", str(tmp_path / "a.zarr"))
    source.save(tmp_path / "d.zarr")
    shows(page, "#jobs button:first-child .name", str(tmp_path / "d.zarr"))
    assert page.inner_text("#title") == page.inner_text(":focus .name") == str(tmp_path / "a.zarr")
    assert page.get_attribute(":focus", "aria-pressed") == "true"
    page.press("#follow", "Space")
    shows(page, "#title", str(tmp_path / "d.zarr"))


def test_a_new_job_does_not_replace_text_that_is_selected(client, page, source, out):
    source.median(3).save(out)
    page.goto(address(client))
    page.locator("#steps").select_text()
    after_an_update(page)
    source.laplace().compute()
    after_an_update(page)
    assert page.evaluate("getSelection().toString()") == "median:size=3"


def test_the_running_tiles_of_a_dask_array(client, tmp_path):
    import dask.array as da

    gate, pixels = tmp_path / "go on", IMAGE * 0
    pixels[90, 170] = 1
    image = pl.open(da.from_array(pixels, chunks=80)).map(holding(gate), halo=1, check=False)
    with ThreadPoolExecutor() as pool:
        job = pool.submit(image.compute, tile=80)
        try:
            until(lambda: any([80, 160, 160, 240] in each["running"] for each in jobs(client)), 30)
        finally:
            gate.touch()
    assert (job.result() == pixels).all() and jobs(client)[0]["running"] == []


def test_the_page_tells_of_the_sweeps(client, source):
    source.iterate("uniform:size=3", n=6, depth=2).compute()
    assert jobs(client)[0]["plan"].startswith("Sweeps: 6, 2 at a time with a halo of 2")


def test_dask_knows_the_tasks_the_job_and_its_stages(client, source, out):
    pytest.importorskip("bokeh")
    with get_task_stream() as stream:
        report = source.white_tophat(3).gaussian(1).save(out, tile=40, route="overlap")
    names = {key_split(task["key"]) for task in stream.data}
    assert names >= {"read", "overlap-white-tophat-gaussian-and-write"}
    span = client.cluster.scheduler.extensions["spans"].root_spans[-1]
    assert span.name == (f"white-tophat-gaussian: {out}",)

    def seconds(stage):
        metrics = span.cumulative_worker_metrics.items()
        return sum(amount for key, amount in metrics if key[2:] == (stage, "seconds"))

    until(lambda: all(seconds(s) == pytest.approx(report.stage_seconds[s]) for s in STAGES), 20)


def test_dasks_pages_link_to_ours(client, source):
    pytest.importorskip("bokeh")
    status = requests.get(client.dashboard_link, timeout=30).text
    assert 'href="pipeline"' in status
    assert 'href="gpu"' in status or source.plan().device == "cpu"


def test_a_performance_report_replaces_only_its_like(client, source, out, tmp_path):
    pytest.importorskip("bokeh")
    file = tmp_path / "report.html"
    for _ in range(2):
        source.median(3).save(out, overwrite=True, performance_report=file)
    assert "median-and-write" in file.read_text()
    file.write_text("mine")
    with pytest.raises(FileExistsError, match="not a performance report"):
        source.save(out, overwrite=True, performance_report=file)


@pytest.mark.parametrize("tile", [20, 40])
def test_a_finished_job_keeps_nothing_on_the_workers(client, source, out, tile):
    gc.disable()  # an idle notebook may not collect for hours
    try:
        source.white_tophat(3).gaussian(1).save(out, tile=tile, route="overlap")
        source.median(3).compute(tile=tile, route="overlap")
        source.iterate("uniform:size=3", n=6, depth=2).compute()
        until(lambda: not client.cluster.scheduler.tasks, 10)
    finally:
        gc.enable()


def test_a_kept_traceback_keeps_nothing_on_the_workers(client, source, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("pipeline.execution.schedulers.DaskCluster.fetch", interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:
        source.median(3).compute(tile=40, route="overlap")
    until(lambda: not client.cluster.scheduler.tasks, 10)
    assert kept.traceback


def test_on_a_scheduler_that_the_user_started(cli, page, source, tmp_path):
    pytest.importorskip("bokeh")
    file = tmp_path / "scheduler.json"
    where = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file
    with (
        dask("scheduler", "--port", "0", "--dashboard-prefix", "lab", *where),
        dask("worker", "--no-nanny", *where),
        Client(scheduler_file=str(file), set_as_default=False) as client,
    ):
        port = client.scheduler_info()["services"]["dashboard"]
        with client.as_current():
            source.median(3).compute()
        words = "run in.zarr out.zarr laplace --performance-report p.html --report r.json".split()
        assert cli(*words, "--cluster", "none")[0] == 2
        assert cli(*words, "--cluster", file)[0] == 0
        url = f"http://127.0.0.1:{port}/lab/pipeline"
        assert "<canvas" in requests.get(f"{url}/", timeout=10).text
        for name, status in {"page.py": 404, "none.js": 404, "figures.json?page=x": 400}.items():
            assert requests.get(f"{url}/{name}", timeout=10).status_code == status
        page.goto(url)
        page.click("#jobs button:nth-child(2)")
        shows(page, "#steps", "median:size=3")
        page.click("#jobs button:nth-child(1)")
        shows(page, "#steps", "laplace")
        assert page.is_hidden("#offline")
    page.wait_for_selector("#offline")
    assert json.loads(Path("r.json").read_text())["bottleneck"] == page.inner_text("#bottleneck")
    assert "laplace-and-write" in Path("p.html").read_text()


@pytest.mark.parametrize(
    ("stages", "says"),
    [
        ({}, "No tile"),
        ({"read": 6, "kernel": 3, "write": 1}, "Reading and decoding takes 60%.*chunks of some"),
        ({"kernel": 9, "write": 1}, "Filtering takes 90%.*use a GPU"),
        ({"encode": 10}, "Encoding.*lighter codec"),
        ({"write": 10}, "Writing.*larger chunks"),
        ({"kernel": 1}, "wait 90% of the time"),
    ],
)
def test_the_sentence_names_the_stage_and_a_change(source, stages, says):
    plan = source.median(3).plan(device="cpu")
    threads = plan._resources.workers * plan._main.setting.threads
    assert re.search(says, bottleneck(plan, {s: n * threads for s, n in stages.items()}, 10))
