"""Batches and plates on the page at /pipeline, with a real cluster and a real browser."""

import json
import re
import threading
import time
from pathlib import Path

import generate
import pytest
import tifffile
from dashboard import (
    COLOURS,
    address,
    after_an_update,
    browser_page,
    figures,
    holding,
    meanwhile,
    rows,
    shows,
)
from distributed import Client
from images import plate
from processes import until

import pipeline as pl
from pipeline.diagnostics.batch_monitor import BatchMonitor
from pipeline.diagnostics.dashboard import watching
from pipeline.diagnostics.dashboard.page import TOPIC
from pipeline.diagnostics.watch import Audience
from pipeline.jobs.batches import Batch
from pipeline.jobs.job_files import read_job_file

IMAGE = generate.image((24, 32), "uint16")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_an_empty_folder")]


@pytest.fixture
def page(client):
    with browser_page() as page:
        page.goto(address(client))
        yield page


def tiffs(count, broken=None):
    """Write so many TIFFs, of which one may hold an error page, and return their names."""
    Path("in").mkdir(exist_ok=True)
    names = [f"in/{number:02}.tif" for number in range(count)]
    for name in names:
        tifffile.imwrite(name, IMAGE)
    if broken is not None:
        Path(names[broken]).write_text("<html><body>503 Service Unavailable</body></html>")
    return names


def run_batch(title, inputs="in/*.tif", tell=None, **options):
    job = {"version": 1, "input": inputs, "output": "out/{name}.zarr", "steps": ["laplace"]}
    Path(title).write_text(json.dumps(job | options))
    batch = Batch(title, read_job_file(Path(title), {}), lambda outcome: None)
    assert batch.needs_workers()
    batch.run(tell)
    return batch.outcomes


def monitor_of(title, count):
    """The monitor of a batch whose images a test settles itself, without filtering any."""
    return BatchMonitor(title, "", [f"t{n}.tif" for n in range(count)], ["laplace"], Audience())


def wells(count):
    return pl.open(plate("plate.zarr", {f"A/{n + 1:02}/0": IMAGE for n in range(count)}))


def counts(page):
    return page.locator("#filters button").all_inner_texts()


def test_one_of_six_tiffs_is_an_error_page(page):
    names = tiffs(6, broken=3)
    outcomes = run_batch("six.yaml")
    shows(page, "#title", "six.yaml")
    shows(page, "#state", "1 image failed")
    (state, name, reason), *others = rows(page)
    assert (state, name, reason) == ("failed", names.pop(3), str(outcomes[3].error))
    assert others == [("done", name, "") for name in names]
    assert page.inner_text("#finished") == "6 of 6" and page.is_visible("#bar-failed")
    assert counts(page) == ["all 6", "1 failed", "0 running", "0 not run", "5 done", "0 skipped"]
    listed = page.locator("#jobs button", has_text="six.yaml").locator(".state")
    assert listed.all_inner_texts() == ["1 image failed"]
    assert listed.get_attribute("data-state") == "failed"
    assert page.is_hidden("#tiles") and page.is_hidden("#pager")


def test_an_early_failure_among_65_stays_in_sight(page):
    names = tiffs(65, broken=2)
    run_batch("many.yaml")
    shows(page, "#finished", "65 of 65")
    listed = rows(page)
    assert listed[0][:2] == ("failed", names[2]) and sorted(row[1] for row in listed) == names


def test_images_of_an_earlier_run_are_skipped(page):
    names = tiffs(3)
    run_batch("first.yaml", [names[0], names[2]])
    run_batch("second.yaml")
    shows(page, "#title", "second.yaml")
    shows(page, "#state", "done")
    assert [row[0] for row in rows(page)] == ["skipped", "done", "skipped"]
    assert page.inner_text("#finished") == "3 of 3" and page.is_hidden("#bar-failed")


def test_a_plate_is_one_job_under_its_own_name(client, page, tmp_path):
    gate, before = tmp_path / "go on", len(figures(client)["jobs"])
    image = wells(12).map(holding(gate), check=False)
    with meanwhile(lambda: image.save("smooth.ome.zarr"), gate.touch) as job:
        shows(page, "#title", "smooth.ome.zarr")
        shows(page, "#filters [data-key=running]", re.compile("^[1-9]"))
        assert {row[0] for row in rows(page)} == {"running", "waiting"}
        assert (page.inner_text("#finished"), page.inner_text("#left")) == ("0 of 12", "unknown")
        assert ".partial" not in page.content()
    job.result()
    shows(page, "#state", "done")
    assert sorted(rows(page)) == sorted(("done", f"A/{n + 1:02}/0", "") for n in range(12))
    assert len(figures(client)["jobs"]) == before + 1 and ".partial" not in page.content()


def test_a_stopped_plate_has_no_running_image(page, tmp_path, monkeypatch):
    gate, seen, tell = tmp_path / "go on", threading.Event(), BatchMonitor.tell

    def stop_once_seen(monitor):
        if seen.is_set():
            gate.touch()
            raise KeyboardInterrupt
        tell(monitor)

    monkeypatch.setattr(BatchMonitor, "tell", stop_once_seen)
    image = wells(20).map(
        holding(gate), check=False
    )  # That is more than the workers are sent at once.
    with meanwhile(lambda: image.save("stopped.ome.zarr"), seen.set):
        shows(page, "#title", "stopped.ome.zarr")
        page.wait_for_selector("#rows [data-state=running]")
    shows(page, "#state", "stopped")
    assert {row[0] for row in rows(page)} - {"done"} == {"not run"} and "0 running" in counts(page)


def test_a_batch_whose_client_has_gone_is_stopped(client, page):
    other = Client(client.scheduler.address, security=client.security, set_as_default=False)
    with other, watching(monitor_of("gone.yaml", 3), other, "laplace") as monitor:
        monitor.settle(0, "failed", "Why.")
        monitor.see({1: 0.5})
        shows(page, "#state", "running, 1 image failed")
        assert [row[0] for row in rows(page)] == ["failed", "running", "waiting"]
        other.close()
        shows(page, "#state", "stopped, 1 image failed")
        assert [row[0] for row in rows(page)] == ["failed", "not run", "not run"]


def test_an_image_that_runs_alone_shows_its_tiles(client, page):
    generate.store("large.zarr", generate.image((160, 240), "uint16"), chunks=(20, 20))
    seen = threading.Event()

    def hold_once_posted(progress):
        current = (figures(client)["shown"] or {}).get("current")
        if current and current["tiles"] > len(current["running"]):
            seen.wait()
        elif not seen.is_set():
            time.sleep(0.05)

    def run():
        return run_batch("alone.yaml", "large.zarr", hold_once_posted, tile=20)

    with meanwhile(run, seen.set) as job:
        shows(page, "#current-name", re.compile(r"large\.zarr$"))
        until(lambda: page.evaluate(COLOURS)["done"])
        assert page.is_visible("#map") and "160x240" in page.inner_text("#current-progress")
        assert rows(page) == [("running", "large.zarr", "")]
        assert sum(map(int, page.locator("#workers td:nth-child(2)").all_inner_texts())) > 0
    job.result()
    shows(page, "#state", "done")
    assert page.is_hidden("#tiles")


def test_any_of_50_000_images_is_found_by_keyboard(client, page):
    with watching(monitor_of("huge.yaml", 50_000), client, "laplace") as monitor:
        monitor.see({})
        for number in range(49_999):
            monitor.settle(number, "done", size=1)
        monitor.settle(49_999, "failed", "<img src=x>")
    shows(page, "#finished", "50,000 of 50,000")
    assert rows(page)[0] == ("failed", "t49999.tif", "<img src=x>") and len(rows(page)) == 100
    assert not page.query_selector("img")
    assert len(json.dumps(figures(client))) < 30_000 and not client.get_events(TOPIC)
    page.press("#last", "Enter")
    shows(page, "#range", "49,901\N{EN DASH}50,000 of 50,000")
    assert rows(page)[-1][1] == "t49998.tif" and page.get_attribute(":focus", "id") == "last"
    page.press("#previous", "Enter")
    shows(page, "#range", "49,801\N{EN DASH}49,900 of 50,000")
    page.press("#filters [data-key=failed]", "Space")
    shows(page, "#rows .name", ["t49999.tif"])
    page.locator("#search").press_sequentially("T31415")
    page.wait_for_selector("#no-rows")
    page.press("#filters [data-key=all]", "Enter")
    shows(page, "#rows .name", ["t31415.tif"])


def test_focus_selection_and_scrolling_survive_updates(client, page):
    place = """() => [
        document.activeElement.id,
        getSelection().toString(),
        Math.round(getSelection().getRangeAt(0).getBoundingClientRect().top
            - document.getElementById("image-list").getBoundingClientRect().top),
    ]"""
    with watching(monitor_of("long.yaml", 90), client, "laplace") as monitor:
        monitor.see({60: 0.5})
        shows(page, "#title", "long.yaml")
        name = page.locator("#rows .name", has_text="t60.tif")
        name.scroll_into_view_if_needed()
        name.select_text()
        page.focus("#image-list")
        before = page.evaluate(place)
        assert before[:2] == ["image-list", "t60.tif"]
        assert page.eval_on_selector("#image-list", "list => list.scrollTop") > 0
        for number in range(89):
            monitor.settle(number, "done", size=1)
        monitor.settle(89, "failed", "It moves to the top of the list.")
    shows(page, "#finished", "90 of 90")
    pl.open(IMAGE).laplace().save("newer.zarr")
    shows(page, "#jobs button:first-child .name", "newer.zarr")
    after_an_update(page)
    assert page.evaluate(place) == pytest.approx(before, abs=1)
