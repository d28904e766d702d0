"""Exact statistics of a whole image, found in a few passes whose memory does not grow with it."""

from pipeline.backends.histograms import memory
from pipeline.graph.statistics.extremes import FromExtremes
from pipeline.graph.statistics.histogram import Histogram
from pipeline.graph.statistics.population import Population
from pipeline.graph.statistics.summary import Percentiles, Summary
from pipeline.graph.statistics.threshold import THRESHOLDS, AutoThreshold

__all__ = [
    "THRESHOLDS",
    "AutoThreshold",
    "FromExtremes",
    "Histogram",
    "Percentiles",
    "Population",
    "Summary",
    "memory",
]
