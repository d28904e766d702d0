"""Leave the heavy cases of a parametrised test to `make test-slow`."""

import pytest


def slow(*values):
    """Return one case, with a value for each parameter, that is marked slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(values, *quick):
    """Return the values of a single parameter, all marked slow but those in `quick`."""
    values = list(values)
    assert all(value in values for value in quick)
    return [value if value in quick else slow(value) for value in values]
