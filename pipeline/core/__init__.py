"""The vocabulary of the package: shapes and boxes, axes, dtypes, units, holes and image specs."""
