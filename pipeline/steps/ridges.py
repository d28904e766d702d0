"""Steps that enhance tubes and lines."""

from pipeline.steps.registry import Chain


class RidgeMethods(Chain):
    pass
