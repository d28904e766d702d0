"""Finding and measuring the objects in one block, and joining those that cross between blocks."""
