"""Open a file with GDAL, through rasterio, in any of our stores."""

import contextlib
import io
import threading
import warnings
from collections.abc import Iterator
from typing import IO, Any

from pipeline.errors import root_cause
from pipeline.storage import Disk, Folder, streams
from pipeline.storage.faults import retry
from pipeline.storage.places import inside

_OPTIONS = {
    "GDAL_NUM_THREADS": "1",  # a job's threads already read side by side
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    "GTIFF_REPORT_COMPD_CS": "YES",  # or the vertical part of an older GeoTIFF's CRS is lost
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "YES",  # or a JPEG that is cut short ends in grey
}
_ROOT = "folder"  # what GDAL takes for the folder of a file that is not on a disk
_filters_lock = threading.Lock()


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
        with rasterio.Env(**_OPTIONS, **options):
            yield
    except Exception as error:
        if not type(error).__module__.startswith("rasterio"):  # not all of its errors are public
            raise
        raise ValueError(str(root_cause(error)).strip()) from None


@contextlib.contextmanager
def opened(file: Folder, driver: str, *, page: int | None = None, **options: Any) -> Iterator[Any]:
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

    def size_of(path: str) -> int:
        try:
            place = inside(folder, path.removeprefix(f"{_ROOT}/"))
            if path.startswith(f"{_ROOT}/") and (entry := retry(place.entry)):
                return entry.size
        except Exception as error:
            errors.append(error)
        raise FileNotFoundError(path)

    class Files(FileContainer):  # type: ignore[misc]
        def open(self, path: str, mode: str = "r", **_: Any) -> Any:
            self.size(path)
            place = inside(folder, path.removeprefix(f"{_ROOT}/"))
            return _Recording(stack.enter_context(streams.streamed(place)), errors)

        def size(self, path: str) -> int:
            return sizes[path] if path in sizes else sizes.setdefault(path, size_of(path))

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

    sizes: dict[str, int] = {}
    with contextlib.ExitStack() as stack:
        try:
            yield Files()
        finally:
            if errors:
                raise errors[0]


class _Recording(io.RawIOBase):
    """A stream that notes its errors in a list, and then seems to have ended."""

    def __init__(self, stream: IO[bytes], errors: list[Exception]) -> None:
        self._stream, self._errors = stream, errors

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        try:
            return self._stream.read(size)
        except Exception as error:
            self._errors.append(error)
            return b""
