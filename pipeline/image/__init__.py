"""`Image`, the lazy image that steps are added to."""

from pipeline.image.image import Image

__all__ = ["Image"]
