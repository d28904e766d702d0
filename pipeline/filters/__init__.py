"""What to compute: each step is a recipe over the primitives in `pipeline.ops`."""

from pipeline.filters.convolution import ConvolutionMethods
from pipeline.filters.pointwise import PointwiseMethods
from pipeline.filters.step import Step, catalogue, lower
from pipeline.filters.syntax import StepLike, parse_steps


class StepMethods(ConvolutionMethods, PointwiseMethods):
    """One method for each step."""


__all__ = ["Step", "StepLike", "StepMethods", "catalogue", "lower", "parse_steps"]
