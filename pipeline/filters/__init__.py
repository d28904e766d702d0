"""What to compute: each step is a recipe over the primitives in `pipeline.ops`."""

from pipeline.filters.calibration import Spacing, derivative_unit, in_pixels
from pipeline.filters.channels import on_channels
from pipeline.filters.content import Content
from pipeline.filters.contrast import ContrastMethods
from pipeline.filters.convolution import ConvolutionMethods
from pipeline.filters.custom import Map
from pipeline.filters.derivatives import DerivativeMethods
from pipeline.filters.iteration import Iterate, IterationMethods
from pipeline.filters.lowering import Lowered, lower, lowered
from pipeline.filters.pointwise import PointwiseMethods
from pipeline.filters.rank import RankMethods
from pipeline.filters.revisions import since_format_1
from pipeline.filters.step import AxesStep, GaussianStep, Step, catalogue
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
    "Content",
    "GaussianStep",
    "Iterate",
    "Lowered",
    "Map",
    "Spacing",
    "Step",
    "StepLike",
    "StepMethods",
    "catalogue",
    "check_count",
    "derivative_unit",
    "in_pixels",
    "lower",
    "lowered",
    "on_channels",
    "parse_steps",
    "since_format_1",
]
