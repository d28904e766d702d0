"""Rewrites the text of every warning that Python prints or logs.

This replaces `warnings.formatwarning`, which CPython honours but does not document as a hook. The
documented hook, `warnings.showwarning`, does not last: `catch_warnings` and
`logging.captureWarnings` both replace it, and later restore whichever one they found.
"""

import warnings
from collections.abc import Callable
from typing import Any


def rewrite_warnings(rewrite: Callable[[str], str]) -> None:
    """Pass the text of each warning in this process through `rewrite` from now on."""
    format_warning = warnings.formatwarning

    def format_rewritten(*arguments: Any, **options: Any) -> str:
        return rewrite(format_warning(*arguments, **options))

    warnings.formatwarning = format_rewritten
