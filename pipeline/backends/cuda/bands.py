"""Cut the axis that a kernel marches along into bands, one for each block."""

from pipeline.core.geometry import ceil_div


def band_length(length: int, run_up: int, columns: int, resident: int) -> int:
    """Choose how far each block marches.

    Each of `columns` is cut alike, and the GPU runs `resident` blocks at once. A block spends
    `run_up` steps before its first result, so long bands waste less, while short ones balance the
    work better.
    """

    def cost(bands: int) -> float:
        waves = ceil_div(columns * bands, resident)
        return (waves + 0.5) * (ceil_div(length, bands) + run_up)

    options = {min(length, max(1, waves * resident // columns)) for waves in range(1, 33)}
    return ceil_div(length, min(sorted(options), key=cost))
