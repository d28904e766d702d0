"""The GPU back end. Only `launch` imports CuPy, so kernels can be chosen and compiled anywhere."""
