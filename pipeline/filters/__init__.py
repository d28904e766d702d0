"""What to compute: each step is a recipe over the primitives in `pipeline.ops`."""

from pipeline.filters.calibration import Spacing, in_pixels
from pipeline.filters.channels import check_keeps_labels, on_channels
from pipeline.filters.contrast import ContrastMethods
from pipeline.filters.convolution import ConvolutionMethods
from pipeline.filters.custom import Map
from pipeline.filters.derivatives import DerivativeMethods
from pipeline.filters.iteration import Iterate, IterationMethods
from pipeline.filters.lowering import Carried, lower
from pipeline.filters.pointwise import PointwiseMethods
from pipeline.filters.rank import RankMethods
from pipeline.filters.step import AxesStep, Step, catalogue
from pipeline.filters.syntax import StepLike, check_count, parse_steps


class StepMethods(
    ConvolutionMethods,
    RankMethods,
    DerivativeMethods,
    ContrastMethods,
    PointwiseMethods,
    IterationMethods,
):
    """One method for each step."""


__all__ = [
    "AxesStep",
    "Carried",
    "Iterate",
    "Map",
    "Spacing",
    "Step",
    "StepLike",
    "StepMethods",
    "catalogue",
    "check_count",
    "check_keeps_labels",
    "in_pixels",
    "lower",
    "on_channels",
    "parse_steps",
]
