"""A cluster that we start admits only its owner. Each test connects to one that it has started."""

import os
import sys
import urllib.parse

import generate
import psutil
import pytest
from keys import assert_needs_its_keys
from marks import slow
from processes import python

import pipeline as pl
from pipeline.clusters.workers import list_workers


def test_a_client_with_no_keys_or_other_keys_is_shut_out(client):
    assert_needs_its_keys(client)
    assert pl.open(generate.image((8, 8))).linear(0, 3).compute().min() == 3


# The script changes its user id after Python has started, since that user may not be able to
# run this interpreter.
VISITOR = """
import encodings.idna, http.client, os, sys
os.setuid(int(sys.argv[1]))
for port, path in zip(sys.argv[2::2], sys.argv[3::2]):
    connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=30)
    try:
        connection.request("GET", path)
        print(connection.getresponse().status)
    except ConnectionError:
        print("closed")
"""


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs root on Linux")
def test_the_http_pages_are_for_the_owner(client):
    port = urllib.parse.urlsplit(client.dashboard_link).port
    paths = ["/pipeline/figures.json", "/info/main/logs.html", "/json/counts.json", "/health"]
    pages = [(port, path) for path in paths]
    workers = list_workers(client).values()
    pages += [(worker["services"]["dashboard"], "/health") for worker in workers]
    words = [word for page in pages for word in page]
    assert python("-c", VISITOR, 0, *words).stdout.split() == ["200"] * 6
    assert python("-c", VISITOR, 65534, *words).stdout.split() == ["closed"] * 6


def test_http_stays_on_loopback_and_preloads_are_kept_when_workers_listen_elsewhere(tmp_path):
    (preload := tmp_path / "mine.py").write_text("def dask_setup(server): server.mine = True")
    with pl.cluster(device="cpu", workers=1, host="127.0.0.2", preload=str(preload)) as client:
        ((address, pid),) = client.run(os.getpid).items()
        assert client.run(lambda dask_worker: dask_worker.mine)[address]
        listening = [c.laddr for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"]
    elsewhere = [f"tls://{ip}:{port}" for ip, port in listening if ip != "127.0.0.1"]
    assert elsewhere == [address] and len(listening) == 2


@pytest.mark.parametrize("option", [{"security": False}, slow({"protocol": "tcp"})])
def test_an_option_that_rules_tls_out_is_obeyed_with_a_warning(option):
    with (
        pytest.warns(pl.PipelineWarning, match="has no TLS"),
        pl.cluster(device="cpu", workers=1, **option) as client,
    ):
        assert client.scheduler.address.startswith("tcp://127.0.0.1")
    with pytest.raises(ValueError, match="rules it out"):
        pl.cluster(device="cpu", workers=1, security=True, protocol="tcp")
