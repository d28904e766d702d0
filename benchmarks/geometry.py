"""Time Otsu's threshold, a deskew and a resampling of a CuPy volume beside cuCIM and cupyx.

python benchmarks/geometry.py

Each side gives a whole result on the GPU, and every pixel of ours is checked.
"""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import cupy
import cupyx.scipy.ndimage as ndimage
import volumes
from cucim.skimage import filters
from harness import Array, Table, gpu_milliseconds
from workloads import VOLUME

import pipeline as pl

ANGLE, STEP = 31.8, 2  # degrees, and the stage's step in pixels
SPACING = f"{STEP}um", "1um", "1um"
SHIFT = round(STEP * math.cos(math.radians(ANGLE)), 12)
WIDER = (*VOLUME[:2], VOLUME[2] + math.ceil(SHIFT * (VOLUME[0] - 1)))
SHEAR = [[1, 0, 0], [0, 1, 0], [-SHIFT, 0, 1]]

# For each row: our step, the peer's name, and the peer's call.
ROWS: dict[str, tuple[str, str, Callable[[Array], Array]]] = {
    "Otsu's threshold and its mask": (
        "threshold:value=otsu",
        "cuCIM",
        lambda image: image > filters.threshold_otsu(image),
    ),
    "deskew, linear": (
        f"deskew:angle={ANGLE}",
        "cupyx",
        lambda image: ndimage.affine_transform(image, cupy.array(SHEAR), 0, WIDER, order=1),
    ),
    "z doubled, linear": (
        "resample:factor=[2,1,1]",
        "cupyx",
        lambda image: ndimage.zoom(image, (2, 1, 1), order=1, mode="mirror", grid_mode=True),
    ),
}


def check(name: str, image: Array, result: Array, peer: Callable[[Array], Array]) -> None:
    is_mask = result.dtype == "uint8"
    expected = peer(image if is_mask else image.astype("float64"))
    allowed = 0 if is_mask else volumes.tolerance(image)
    volumes.compare(expected.astype("float64"), result, allowed, name)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = volumes.generate(Path(folder, "v.zarr"), VOLUME, "uint16", (64, 256, 256))
        image = cupy.asarray(volumes.opened(path).read().result())
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "\n")
    with Table("Work", "Ours, ms", "Peer", "Peer, ms", "Times faster") as table:
        for name, (step, peer_name, peer) in ROWS.items():
            with table.row(name) as cells:

                def ours(step: str = step) -> Array:
                    return pl.apply(image, step, spacing=SPACING if "deskew" in step else None)

                check(name, image, ours(), peer)
                own, theirs = gpu_milliseconds(ours), gpu_milliseconds(lambda p=peer: p(image))
                cells += [f"{own:.2f}", peer_name, f"{theirs:.2f}", f"{theirs / own:.1f}"]


if __name__ == "__main__":
    main()
