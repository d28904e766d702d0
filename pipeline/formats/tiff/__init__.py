"""TIFF in its flavours: OME-TIFF, ImageJ's, the instruments' dialects, and COG."""
