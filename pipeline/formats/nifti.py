"""To be written."""

from typing import Any, NoReturn

from pipeline.formats.entry import Format


def of_dataset(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError


FORMAT = Format("nifti", (), lambda request: False, of_dataset)
