"""The eigenvalues of small symmetric matrices, in descending order and without a branch.

The usual closed form for three dimensions loses half of its digits where two eigenvalues are nearly
equal, as they are in every round tube. So it is used only for the eigenvalue that lies farthest
from the other two. Removing that one from the matrix leaves eigenvalues of 0 and plus and minus
half the gap between the others, so the gap follows from a sum of squares. Each error is then a few
roundings of the largest entry.

The entries are xx, yx, yy, zx, zy and zz, and their magnitudes add up to about 1. `real` is their
scalar type, since a plain constant would turn the arithmetic into float64.
"""

import math
from typing import Any

from pipeline.backends.cpu.compiling import helper
from pipeline.backends.ridges import ROOT_GUESS

Entries = tuple[Any, ...]


@helper
def squared_norm(h: Entries) -> Any:
    xx, yx, yy, zx, zy, zz = h
    mixed = yx * yx + zx * zx + zy * zy
    return xx * xx + yy * yy + zz * zz + (mixed + mixed)


@helper
def of_plane(h: Entries, real: Any) -> Entries:
    """Return the larger eigenvalue twice, and then the smaller."""
    mean, half = (h[0] + h[2]) * real(0.5), (h[0] - h[2]) * real(0.5)
    gap = math.sqrt(half * half + h[1] * h[1])
    return mean + gap, mean + gap, mean - gap


@helper
def _largest_root(r: Any, real: Any) -> Any:
    """Solve e**3 - 3 e = 2 r. A loop here would keep the caller's from being vectorised."""
    a, b, c, d, e = ROOT_GUESS
    guess = (((real(a) * r + real(b)) * r + real(c)) * r + real(d)) * r + real(e)
    return _newton_step(_newton_step(guess, r, real), r, real)


@helper
def _newton_step(e: Any, r: Any, real: Any) -> Any:
    return e - (e * (e * e - real(3)) - (r + r)) / (real(3) * (e * e - real(1)))


@helper
def of_volume(h: Entries, real: Any) -> Entries:
    one, two, three = real(1), real(2), real(3)
    # Without its mean and in units of `spread`, the matrix B has the polynomial e**3 - 3 e - det B.
    mean = (h[0] + h[2] + h[5]) * real(1 / 3)
    xx, yx, yy, zx, zy, zz = h[0] - mean, h[1], h[2] - mean, h[3], h[4], h[5] - mean
    spread = math.sqrt(squared_norm((xx, yx, yy, zx, zy, zz)) * real(1 / 6))
    by = one / max(spread, real(1e-18))
    xx, yx, yy, zx, zy, zz = xx * by, yx * by, yy * by, zx * by, zy * by, zz * by

    determinant = xx * (yy * zz - zy * zy) - yx * (yx * zz - zy * zx) + zx * (yx * zy - yy * zx)
    e = math.copysign(_largest_root(min(abs(determinant) / two, one), real), determinant)

    # The matrix that is left is a B + b - g B**2.
    g = e / (two * (e * e - one))
    a, b = one - g * e, e / two - g * (e * e - three)
    left = (
        a * xx + b - g * (xx * xx + yx * yx + zx * zx),
        a * yx - g * (yx * (xx + yy) + zx * zy),
        a * yy + b - g * (yx * yx + yy * yy + zy * zy),
        a * zx - g * (zx * (xx + zz) + yx * zy),
        a * zy - g * (zy * (yy + zz) + yx * zx),
        a * zz + b - g * (zx * zx + zy * zy + zz * zz),
    )
    gap = math.sqrt(squared_norm(left) / two)
    upper, lower = gap - e / two, -gap - e / two
    middle = upper if e > 0 else lower
    return mean + spread * max(e, upper), mean + spread * middle, mean + spread * min(e, lower)
