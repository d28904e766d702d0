"""An interrupt leaves nothing of a job on the cluster, at whichever moment it arrives."""

import signal

import generate
import pytest
from distributed import Client, Future
from processes import until

import pipeline as pl


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["after submitting", "before releasing"])
def test_no_task_outlives_an_interrupt(client, interruptible, monkeypatch, out, moment):
    submit, release, sent = Client.get, Future.release, []

    def interrupt_once():
        if not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    def submitting(*given, **options):
        started = submit(*given, **options)
        interrupt_once()
        return started

    def releasing(future):
        if not future._cleared and future.status == "finished":
            interrupt_once()
        release(future)

    if moment == "after submitting":
        monkeypatch.setattr(Client, "get", submitting)
    else:
        monkeypatch.setattr(Future, "release", releasing)
    image = pl.open(generate.image((64, 64))).uniform(3)
    # Like a notebook, `caught` keeps the traceback, and with it every future in its frames.
    with pytest.raises(KeyboardInterrupt) as caught:
        image.save(out, chunks=16, tile=16)
    until(lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    assert not out.exists()
    del caught
