"""What to compute. A filter is a recipe over the primitives in `pipeline.core.primitives`."""

from pipeline.steps.arithmetic import ArithmeticMethods
from pipeline.steps.calibration import Spacing, derivative_unit, in_pixels
from pipeline.steps.channels import on_channels
from pipeline.steps.contrast import ContrastMethods
from pipeline.steps.convolution import ConvolutionMethods
from pipeline.steps.custom import Map
from pipeline.steps.deconvolution import DeconvolutionMethods
from pipeline.steps.derivatives import DerivativeMethods
from pipeline.steps.geometry import GeometryMethods
from pipeline.steps.iteration import Iterate, IterationMethods
from pipeline.steps.local_thresholds import LocalThresholdMethods
from pipeline.steps.lowering import Lowered, lower, lowered
from pipeline.steps.morphology import MorphologyMethods
from pipeline.steps.named_axes import with_letters
from pipeline.steps.objects import ObjectMethods
from pipeline.steps.other_names import step_called
from pipeline.steps.pointwise import PointwiseMethods
from pipeline.steps.rank import RankMethods
from pipeline.steps.registry import catalogue
from pipeline.steps.revisions import since_format_1
from pipeline.steps.ridges import RidgeMethods
from pipeline.steps.selection import SelectionMethods
from pipeline.steps.step import AxesStep, GaussianStep, Step
from pipeline.steps.syntax import StepLike, check_count, parse_steps
from pipeline.steps.unpacking import Unpack


class StepMethods(
    ConvolutionMethods,
    RankMethods,
    MorphologyMethods,
    DerivativeMethods,
    ContrastMethods,
    RidgeMethods,
    LocalThresholdMethods,
    DeconvolutionMethods,
    ObjectMethods,
    PointwiseMethods,
    IterationMethods,
    ArithmeticMethods,
    GeometryMethods,
    SelectionMethods,
):
    """One method for each step."""


__all__ = [
    "AxesStep",
    "GaussianStep",
    "Iterate",
    "Lowered",
    "Map",
    "Spacing",
    "Step",
    "StepLike",
    "StepMethods",
    "Unpack",
    "catalogue",
    "check_count",
    "derivative_unit",
    "in_pixels",
    "lower",
    "lowered",
    "on_channels",
    "parse_steps",
    "since_format_1",
    "step_called",
    "with_letters",
]
