"""Fails when distributed changes where a cluster keeps its `Adaptive` object."""

from distributed import LocalCluster

from pipeline.internals.adaptive import is_adaptive


def test_a_cluster_is_adaptive_from_adapt_until_stop():
    with LocalCluster(n_workers=0, processes=False, dashboard_address="127.0.0.1:0") as cluster:
        assert not is_adaptive(cluster)
        adaptive = cluster.adapt(minimum=0, maximum=1)
        assert is_adaptive(cluster)
        cluster.sync(adaptive.adapt)  # by now the cluster's event loop has started it
        assert is_adaptive(cluster)
        adaptive.stop()
        assert not is_adaptive(cluster)


def test_no_cluster_is_not_adaptive():
    assert not is_adaptive(None)
