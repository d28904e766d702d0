"""Shows an image in a notebook or as a picture: its summary, a preview, and sliders."""
