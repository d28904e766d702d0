"""Correlation by FFT, on either back end."""

from pipeline.backends.fourier.correlator import Correlator, Finish, forget_transforms
from pipeline.backends.fourier.layout import workspace_bytes

__all__ = ["Correlator", "Finish", "forget_transforms", "workspace_bytes"]
