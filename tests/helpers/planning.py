"""Steer the planner, so that a small image takes the paths that a large one would."""

import pipeline as pl
from pipeline.plan import Resources, batching, codecs, sizing, staging


def cut_finely(monkeypatch, rng, least=0):
    """Shrink the size limits, so that a small image has several windows, sub-tiles and batches."""
    for module, names in (
        (sizing, "_GPU_SUB_TILE _CPU_SUB_TILE _CPU_BLOCK"),
        (batching, "_CPU_BATCH _GPU_BATCH _GPU_CODEC_BATCH _MEMORY_BATCH"),
    ):
        for name in names.split():
            monkeypatch.setattr(module, name, max(int(rng.choice([100, 600, 4000])), least))
    for name in (
        "_HALOS_IN_A_SLAB",
        "_HALOS_IN_A_SUB_TILE",
        "_HALOS_IN_A_CPU_BLOCK",
        "_WINDOW_TILES_PER_WORKER",
    ):
        monkeypatch.setattr(sizing, name, 1)
    monkeypatch.setattr(sizing, "_SHORTEST_ROW", 8)
    codecs_on_the_gpu(monkeypatch, bool(rng.choice([True, False])))
    monkeypatch.setattr(sizing, "_WINDOW_TILES", int(rng.choice([2, 6, 99])))


def stage_everything(monkeypatch, piece=2000):
    """Make tiles build each projection and geometric step from pieces of about so many bytes."""
    monkeypatch.setattr(staging, "_MOST_AT_ONCE", {"cpu": 0, "gpu": 0})
    monkeypatch.setattr(staging, "_LEAST_SHRINKING", 0)
    monkeypatch.setattr(staging, "_HANDY_PIECE", {"cpu": piece, "gpu": piece})
    monkeypatch.setattr(staging, "_WORTHWHILE_GAIN", 100)


def codecs_on_the_gpu(monkeypatch, wanted=True):
    """Make the planner choose a GPU's codecs wherever they exist, or else nowhere."""

    def wins(pass_, *_):
        return wanted and pass_.resources.device == "gpu"

    monkeypatch.setattr(codecs, "_gpu_wins", wins)


def force_streaming(monkeypatch):
    """Make an iteration stream through a store, as if its tiles did not fit in memory."""

    def too_large(*_):
        raise pl.errors.TooLargeError

    monkeypatch.setattr("pipeline.plan.rounds.resident", too_large)


def on_gpus(monkeypatch, workers, gpu_memory=64 * 10**9, nvcomp=False, cores=16):
    """Make the planner see that many GPU workers, each with `gpu_memory` bytes."""
    names = tuple(map(str, range(workers)))
    found = Resources("gpu", "a card", names, cores, 16 * 10**9, gpu_memory, nvcomp)
    monkeypatch.setattr("pipeline.clusters.workers.resources", lambda *_, **__: found)
