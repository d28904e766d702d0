"""Find a step by its name, or say what we call an operation that other tools name differently."""

import difflib
import re

from pipeline.errors import InvalidValueError
from pipeline.steps.registry import catalogue
from pipeline.steps.step import Step

# For each step as we write it, the names that it has in ImageJ, scikit-image, OpenCV or GDAL.
_WRITTEN = {
    "minimum": "erode erosion min",
    "maximum": "dilate dilation max",
    "opening": "open",
    "closing": "close",
    "gaussian": "blur gauss gaussianblur smooth lowpass",
    "uniform": "mean average box boxblur boxcar",
    "median": "despeckle medianblur",
    "unsharp": "sharpen unsharpmask",
    "sobel": "edges findedges gradient",
    "gaussian_laplace": "log",
    "difference_of_gaussians": "dog bandpass",
    "white_tophat": "tophat",
    "black_tophat": "blackhat bottomhat",
    "subtract_background": "background highpass",
    "percentile": "rank quantile",
    "std": "stddev stdev variance",
    "deconvolve": "deconvolution decon deconv richardsonlucy lucy rl deblur wiener",
    "frangi": "vesselness",
    "sato": "tubeness ridges",
    "rolling_ball": "ball",
    "threshold_local": "sauvola niblack thresholdsauvola thresholdniblack adaptivethreshold",
    "majority": "mode modal",
    "label": "connectedcomponents components analyzeparticles clump",
    "fill_holes": "fill",
    "remove_small": "removesmallobjects sieve",
    "distance": "edt distancemap distancetransform distancetransformedt proximity",
    "split": "watershed",
    "clip": "clamp",
    "threshold:value=otsu": "otsu autothreshold thresholdotsu binarize",
    "normalize": "normalise stretch rescaleintensity enhancecontrast",
    "calc": "add subtract multiply divide invert abs sqrt math bandmath expression flatfield ndvi",
    "where": "mask",
    "astype": "cast convert dtype",
    "project:method=max": "mip maxproject zproject projection",
    "bin": "downsample downscale coarsen blockreduce aggregate",
    "resample": "resize rescale zoom scale upsample",
    "affine": "rotate shift translate shear warp affinetransform transpose",
    "crop": "slice roi subset flip",
    "channel": "band",
    "stack": "merge concatenate",
}
_BY_OTHER_NAME = {name: written for written, names in _WRITTEN.items() for name in names.split()}
_DECORATION = re.compile(r"^(gr[ae]y|binary|morph)_?|_?filter$|[-_ ]")


def step_called(name: str) -> type[Step]:
    """Return the step with this lower-case name, or raise an error that points to the right one."""
    if name in (steps := catalogue()):
        return steps[name]
    if name == "map":
        raise InvalidValueError("map runs code, so it exists only as Image.map, in Python.")
    if name in ("stats", "histogram"):
        raise InvalidValueError(f"{name} gives numbers and no image. Use `pipeline stats`.")
    if name in ("measure", "peaks"):
        raise InvalidValueError(f"{name} gives a table and no image. Use `pipeline {name}`.")
    hint = f"Did you mean {found!r}?" if (found := meant(name)) else ""
    hint = hint or f"Choose from: {', '.join(steps)}."
    raise InvalidValueError(f"There is no step {name!r}. {hint}")


def meant(name: str) -> str | None:
    """Return the step that `name` is another word for, or a misspelling of."""
    known = _BY_OTHER_NAME | {each.replace("_", ""): each for each in catalogue()}
    close = difflib.get_close_matches(_DECORATION.sub("", name), known, n=1, cutoff=0.75)
    return known[close[0]] if close else None
