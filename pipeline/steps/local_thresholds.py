"""The step that compares each pixel with a threshold from its window."""

from pipeline.steps.registry import Chain


class LocalThresholdMethods(Chain):
    pass
