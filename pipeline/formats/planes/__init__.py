"""Folders of planes, which are read as one image."""
