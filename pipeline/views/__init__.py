"""An image as a person sees it: its summary, a preview of its steps, and sliders for those."""
