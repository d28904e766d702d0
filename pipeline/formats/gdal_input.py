"""To be written."""

from typing import Any, NoReturn

from pipeline.formats.entry import Format


def of_dataset(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError


JPEG_2000 = Format("gdal_input", (), lambda request: False, of_dataset)
VRT = Format("gdal_input", (), lambda request: False, of_dataset)
