"""Formats that hold one volume with a simple header: N5, NIfTI and MRC."""
