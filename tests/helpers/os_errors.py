"""Make calls to the operating system fail, as those to a flaky file system do."""

import os

from pipeline.storage import faults, many_files


def failing(monkeypatch, call, ending, number, times):
    """Make `os.<call>` raise the errno `number` the first `times` times, on paths with `ending`.

    Return a list that gains an item with each call on such a path. Retries barely pause.
    """
    real, tries = getattr(os, call), []

    def sometimes(*arguments, **options):
        if any(str(each).endswith(ending) for each in arguments):
            tries.append(1)
            if len(tries) <= times:
                raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    monkeypatch.setattr(os, call, sometimes)
    monkeypatch.setattr(many_files, "_libc", lambda: None)  # whose calls do not go through `os`
    monkeypatch.setattr(faults, "PAUSES", (0.001,) * 5)
    return tries
