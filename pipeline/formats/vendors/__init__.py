"""The microscope makers' own formats: ND2, CZI and LIF."""
