"""Seeded random jobs on small stores."""

import generate
import numpy as np
from generate import store
from reference import MODES


def random_job(rng, folder):
    """Make a store with a random part absent, and a few cheap steps in any mix of edge modes.

    Return the pixels, the store's path, the axes, the steps and a layout for the output.
    """
    axes = str(rng.choice(["x", "yx", "yx", "yxc", "zyx", "cyx"]))
    shape = tuple(int(rng.integers(1, 4) if a == "c" else rng.integers(5, 50)) for a in axes)
    steps = []
    for name in rng.choice(["uniform", "uniform", "maximum"], rng.integers(1, 4)):
        given = {"size": int(rng.choice([2, 3, 7])), "mode": str(rng.choice([*MODES, "wrap"]))}
        if given["mode"] == "constant":
            given["cval"] = 40
        if "c" in axes and rng.random() < 0.4:
            given |= {"channels": 0} if rng.random() < 0.5 else {"along": axes}
        steps.append({str(name): given})
    values, fill = generate.image(shape, "uint16", rng.integers(99)), int(rng.choice([0, 7]))
    if rng.random() < 0.6:
        kept = tuple(slice(*sorted(rng.integers(0, n + 1, 2))) for n in shape)
        values, whole = np.full_like(values, fill), values
        values[kept] = whole[kept]

    def layout():
        chunks = tuple(int(rng.integers(n // 5 + 1, n // 2 + 2)) for n in shape)
        return {"chunks": chunks} | (
            {"shards": [2 * n for n in chunks]} if rng.random() < 0.3 else {}
        )

    source = store(folder / "in.zarr", values, fill_value=fill, **layout())
    return values, source, axes, steps, {"shards": "none"} | layout()
