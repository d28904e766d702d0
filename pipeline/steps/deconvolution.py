"""The step that undoes a blur."""

from pipeline.steps.registry import Chain


class DeconvolutionMethods(Chain):
    pass
