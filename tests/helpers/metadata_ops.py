"""Images whose pixels come from NumPy or SciPy, and whose spec comes from a metadata rule."""

import dataclasses

import numpy as np
from scipy import ndimage

import pipeline as pl
from pipeline import graph
from pipeline.core.content import Content
from pipeline.graph import metadata


def spec_of(image):
    return graph.finished(image._node).spec


def applied(rule, function, *images):
    """`rule` gets the specs of the images, and `function` their pixels."""
    spec = rule(*map(spec_of, images))
    content = Content.of(spec.dtype, spec.length("c"), labels=spec.is_categorical)
    spec = dataclasses.replace(spec, content=content, unrounded=None)
    pixels = function(*(image.compute() for image in images)).astype(spec.dtype)
    assert pixels.shape == spec.shape
    return pl.Image(dataclasses.replace(pl.open(pixels, axes=spec.axes)._node, spec=spec))


def regridded(image, letters, matrix, offset, lengths):
    """Linear interpolation. `lengths` are the result's along `letters`."""
    axes = [image.axes.index(letter) for letter in letters]
    full, shift, shape = np.eye(len(image.axes)), np.zeros(len(image.axes)), np.array(image.shape)
    full[np.ix_(axes, axes)], shift[axes], shape[axes] = matrix, offset, lengths
    shape = tuple(shape.tolist())
    return applied(
        lambda spec: metadata.after_regrid(spec, letters, matrix, offset, shape),
        lambda pixels: ndimage.affine_transform(pixels, full, shift, shape, float, 1, "nearest"),
        image,
    )


def binned(image, **factors):
    sizes = np.array([*factors.values()])
    lengths = [image.shape[image.axes.index(a)] // factor for a, factor in factors.items()]
    return regridded(image, "".join(factors), np.diag(sizes), (sizes - 1) / 2, lengths)


def sliced(image, letter, item):
    span = range(image.shape[image.axes.index(letter)])[item]
    return regridded(image, letter, [[span.step]], [span.start], [len(span)])


def projected(image, letter):
    axis = image.axes.index(letter)
    return applied(lambda s: metadata.after_projection(s, letter), lambda a: a.max(axis), image)


def stacked(images, letter, position=0, names=None):
    has_axis = [letter in image.axes for image in images]

    def joined(*arrays):
        pairs = zip(arrays, has_axis, strict=True)
        return np.concatenate(
            [a if has else np.expand_dims(a, position) for a, has in pairs], position
        )

    return applied(
        lambda *specs: metadata.after_stack(specs, letter, position, names), joined, *images
    )
