"""Write Imaris files as the description of Imaris 5.5 lays them out.

Bitplane's own writer is only published for Windows.
"""

import h5py
import numpy as np


def state(group, **texts):
    for name, text in texts.items():
        group.attrs[name] = np.frombuffer(str(text).encode(), "S1")


def volume(file, place, shape, dtype, chunks, **options):
    """Create the padded dataset of a level, time and channel."""
    group = file.create_group("DataSet/ResolutionLevel {}/TimePoint {}/Channel {}".format(*place))
    state(group, **{f"ImageSize{axis}": n for axis, n in zip("ZYX", shape, strict=True)})
    padded = [-(-length // step) * step for length, step in zip(shape, chunks, strict=True)]
    return group.create_dataset("Data", padded, dtype, chunks=chunks, **options)


def describe(file, shape, voxel=(2, 0.5, 0.25), corner=(10, -20, 0)):
    state(file, ImarisDataSet="ImarisDataSet", ImarisVersion="5.5.0")
    image = file.create_group("DataSetInfo/Image")
    state(image, Unit="um", **dict(zip("ZYX", shape, strict=True)))
    for axis, length, size, low in zip("210", shape, voxel, corner, strict=True):
        state(image, **{f"ExtMin{axis}": low, f"ExtMax{axis}": low + length * size})


def written(path, pixels, chunks=(4, 8, 16)):
    """Write an image with the axes tczyx, and a second level with half its rows and columns."""
    with h5py.File(path, "w") as file:
        describe(file, pixels.shape[2:])
        for level, image in enumerate([pixels, pixels[..., ::2, ::2]]):
            for place in np.ndindex(pixels.shape[:2]):
                own = image[place]
                data = volume(file, (level, *place), own.shape, own.dtype, chunks, compression=2)
                data[...] = 255
                data[tuple(map(slice, own.shape))] = own
    return path
