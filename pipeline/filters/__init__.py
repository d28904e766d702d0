"""What to compute: each step is a recipe over the primitives in `pipeline.ops`."""

from pipeline.filters.contrast import ContrastMethods
from pipeline.filters.convolution import ConvolutionMethods
from pipeline.filters.custom import Map
from pipeline.filters.derivatives import DerivativeMethods
from pipeline.filters.lowering import lower
from pipeline.filters.pointwise import PointwiseMethods
from pipeline.filters.rank import RankMethods
from pipeline.filters.step import Step, catalogue
from pipeline.filters.syntax import StepLike, parse_steps


class StepMethods(
    ConvolutionMethods, RankMethods, DerivativeMethods, ContrastMethods, PointwiseMethods
):
    """One method for each step."""


__all__ = ["Map", "Step", "StepLike", "StepMethods", "catalogue", "lower", "parse_steps"]
