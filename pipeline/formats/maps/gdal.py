"""Open a file with GDAL, through rasterio, in any of our stores."""

import contextlib
import functools
import io
import re
import threading
import warnings
from collections.abc import Iterator
from typing import IO, Any

from pipeline.errors import InvalidValueError, root_cause
from pipeline.storage import Disk, Folder, streams
from pipeline.storage.faults import retry
from pipeline.storage.output import PNG_START, TIFF_STARTS
from pipeline.storage.places import inside

_OPTIONS = {
    "GDAL_NUM_THREADS": "1",  # a job's threads already read side by side
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    "GTIFF_REPORT_COMPD_CS": "YES",  # or the vertical part of an older GeoTIFF's CRS is lost
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "YES",  # or a JPEG that is cut short ends in grey
    # What the main thread sets holds for every thread, so each option that is ever changed is here.
    "GTIFF_POINT_GEO_IGNORE": "NO",
    "GDAL_PAM_ENABLED": "YES",
    # GDAL then asks for sidecars by name. In a listing it would match names that we do not check.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
}
NO_SIDECARS: dict[str, Any] = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
_DRIVERS = {
    **dict.fromkeys(TIFF_STARTS, "GTiff"),
    PNG_START: "PNG",
    b"\xff\xd8\xff": "JPEG",
    b"\0\0\0\x0cjP  \r\n": "JP2OpenJPEG",
    b"\xff\x4f\xff\x51": "JP2OpenJPEG",  # a bare codestream
}
_ROOT = "folder"  # what GDAL takes for the folder of a file that is not on a disk
_filters_lock = threading.Lock()


def driver_of(start: bytes) -> str | None:
    """Return GDAL's driver for a file that starts like this, if it is one that we rely on."""
    if re.search(rb"<[A-Za-z_]{4}", start.partition(b"\0")[0]):
        return None  # the drivers for XML search this part, and may be tried first
    return next((name for magic, name in _DRIVERS.items() if start.startswith(magic)), None)


def refuse_overview_file(dataset: Any, file: Folder) -> None:
    """Refuse a dataset whose metadata names a file, which GDAL would open to look for a mask."""
    if name := dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS"):
        raise InvalidValueError(
            f"{file} refers to {name} for its overviews, which may be outside the input's folder."
        )


@contextlib.contextmanager
def environment(**options: Any) -> Iterator[None]:
    """Configure GDAL for this block, and raise the cause of its errors as a `ValueError`."""
    import rasterio

    # This is not undone, since `catch_warnings` would disturb other threads. It is only for the
    # warnings that our own calls cause.
    with _filters_lock:
        ignored = rasterio.errors.NotGeoreferencedWarning
        warnings.filterwarnings("ignore", category=ignored, module="rasterio")
    try:
        # With credentials in the environment, rasterio would start a boto3 session for each block.
        with rasterio.Env(rasterio.session.DummySession(), **_OPTIONS | options):
            yield
    except Exception as error:
        if not type(error).__module__.startswith("rasterio"):  # not all of its errors are public
            raise
        failure = ValueError(str(root_cause(error)).strip())
        try:
            raise failure from None
        finally:
            failure.__context__ = None  # GDAL's errors cannot be pickled on their way from a worker


@contextlib.contextmanager
def opened(
    file: Folder, driver: str | None, *, page: int | None = None, **options: Any
) -> Iterator[Any]:
    """Yield the file's dataset. `page` is the offset of a page in a TIFF.

    A file that is not on a disk is read through our own storage, with its credentials and retries.
    """
    import rasterio

    with contextlib.ExitStack() as stack:
        if isinstance(file, Disk):
            path, opener = str(file.path.absolute()), None
        else:
            path, opener = f"{_ROOT}/{file.name}", stack.enter_context(_opener(file.parent))
        stack.enter_context(environment(**options))
        dataset = stack.enter_context(rasterio.open(path, driver=driver, opener=opener))
        if page is not None:
            dataset = stack.enter_context(rasterio.open(f"GTIFF_DIR:off:{page}:{dataset.name}"))
        yield dataset


@contextlib.contextmanager
def _opener(folder: Folder) -> Iterator[Any]:
    """Yield rasterio's view of `folder`. The first error of the store is raised at the end.

    An exception cannot pass through GDAL, which would take the file for short or absent.
    """
    from rasterio.abc import FileContainer

    errors: list[Exception] = []

    @functools.cache
    def streamed(path: str) -> IO[bytes] | None:
        try:
            place = inside(folder, path.removeprefix(f"{_ROOT}/"))
            if path.startswith(f"{_ROOT}/") and retry(place.entry):
                return stack.enter_context(streams.streamed(place))
        except Exception as error:
            errors.append(error)
        return None

    class Files(FileContainer):  # type: ignore[misc]
        def open(self, path: str, mode: str = "r", **_: Any) -> Any:
            if (stream := streamed(path)) is None:
                raise FileNotFoundError(path)
            return _Handle(stream, errors)

        def size(self, path: str) -> int:
            return int(self.open(path).seek(0, io.SEEK_END))

        def isfile(self, path: str) -> bool:
            return True  # `size` has been asked first

        def isdir(self, path: str) -> bool:
            return False

        def ls(self, path: str) -> list[str]:
            raise FileNotFoundError(path)  # so GDAL asks for each file by its name

        def mtime(self, path: str) -> int:
            return 0

        def rm(self, path: str) -> None:
            raise PermissionError(path)

    with contextlib.ExitStack() as stack:
        try:
            yield Files()
        finally:
            if errors:
                raise errors[0]


class _Handle(io.RawIOBase):
    """A position in a shared stream. After an error, which it notes, the file seems to end."""

    def __init__(self, stream: IO[bytes], errors: list[Exception]) -> None:
        self._stream, self._errors, self._position = stream, errors, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._stream.seek(self._position)
        self._position = self._stream.seek(offset, whence)
        return self._position

    def read(self, size: int = -1) -> bytes:
        try:
            self.seek(0, io.SEEK_CUR)
            data = self._stream.read(size)
        except Exception as error:
            self._errors.append(error)
            return b""
        self._position += len(data)
        return data
