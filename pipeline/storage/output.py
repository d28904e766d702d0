"""Writing a Zarr array so that nothing is lost: beside its place first, then renamed into it."""

import contextlib
import json
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.dtypes import DType
from pipeline.errors import (
    AccessError,
    InvalidValueError,
    OutputExistsError,
    PipelineError,
    StoreError,
    brief,
)
from pipeline.geometry import Shape
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.layout import Layout
from pipeline.storage.writer import Writer
from pipeline.storage.zarr_input import as_local_path

# Beside its chunks, an array's folder holds its metadata and what file browsers leave behind.
_OWN_NAMES = ("zarr.json", ".zarray", ".zattrs")
_LONGEST_NAME = 255
_LITTER = (".DS_Store", "Thumbs.db")


class Output:
    """A place to save to, checked against everything that saving there could harm."""

    def __init__(
        self, place: str | os.PathLike[str], inputs: Sequence[Path], *, overwrite: bool
    ) -> None:
        self.shown = as_local_path(place)
        self.path = Path(os.path.realpath(self.shown))
        self._overwrite = overwrite
        try:
            for source in inputs:
                self.check_apart_from(source)
            name = self.shown.name.lower()
            if not name.endswith(".zarr") or name.endswith(".ome.zarr"):
                raise InvalidValueError(
                    f"Cannot write {self.shown}: only a plain Zarr array is supported so far. "
                    "End the name in .zarr (not .ome.zarr)."
                )
            self._check_place()
        except PipelineError:
            raise
        except OSError as error:
            raise AccessError(f"Cannot write {self.shown}: {brief(error)}.") from error

    def check_apart_from(self, source: Path) -> None:
        real = Path(os.path.realpath(source))
        if _within(real, self.path):
            relation = "is" if _within(self.path, real) else "holds"
        elif _within(self.path, real):
            relation = "is inside"
        else:
            return
        raise InvalidValueError(
            f"The output {self.shown} {relation} the input {source}. Choose another path."
        )

    def _check_place(self) -> None:
        if os.path.lexists(self.path):
            if not self._overwrite:
                raise OutputExistsError(
                    f"The output {self.shown} exists. Choose another path, or use --overwrite "
                    "(overwrite=True in Python, overwrite: true in a job file)."
                )
            if objection := _why_not_replaceable(self.path):
                raise OutputExistsError(
                    f"Will not overwrite {self.shown}: {objection}. Move it away yourself."
                )
        if len(os.fsencode(self.path.name)) > _LONGEST_NAME:
            raise InvalidValueError(f"The output's name is too long: over {_LONGEST_NAME} bytes.")
        folder = next(parent for parent in self.path.parents if os.path.lexists(parent))
        if not folder.is_dir():
            raise AccessError(f"Cannot write {self.shown}: {folder} is not a folder.")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise AccessError(f"Cannot write {self.shown}: no permission to write in {folder}.")

    @contextlib.contextmanager
    def writing(self, shape: Shape, dtype: DType, layout: Layout) -> Iterator[Writer]:
        """The array takes its place if the body ends well, and is removed if not."""
        folder, scratch = self._beside("partial"), self._beside("scratch")
        try:
            array = self._create(folder, scratch, shape, dtype, layout)
            yield Writer(ChunkFiles.of(array, folder), scratch, self.shown)
        except BaseException:
            self._discard(scratch)
            self._discard(folder)
            raise
        self._discard(scratch)
        try:
            self._check_place()  # again: the job may have run for hours
            self._swap_in(folder)
        except OSError as error:
            raise StoreError(
                f"The finished result is in {folder}, but could not be moved: {brief(error)}"
            ) from error

    def _beside(self, purpose: str) -> Path:
        return self.path.with_name(f".{self.path.name[:48]}.{uuid.uuid4().hex[:8]}.{purpose}")

    def _discard(self, folder: Path) -> None:
        """Dask cannot interrupt a task. One that is still writing fails once the name is gone."""
        with contextlib.suppress(OSError):
            folder = folder.rename(self._beside("old"))
        shutil.rmtree(folder, ignore_errors=True)

    def _create(
        self, folder: Path, scratch: Path, shape: Shape, dtype: DType, layout: Layout
    ) -> Any:
        import zarr

        v2 = layout.zarr_format == 2
        compressors: Any = layout.compressors
        if v2:
            import numcodecs

            compressors = [numcodecs.get_codec(dict(codec)) for codec in compressors]
        keys: Any = {"name": "v2" if v2 else "default", "separator": layout.separator}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about codecs that the input already uses
                scratch.mkdir(parents=True)
                return zarr.create_array(
                    folder,
                    shape=shape,
                    dtype=dtype,
                    chunks=layout.chunks,
                    shards=layout.shards,
                    compressors=compressors or None,
                    filters=None,
                    fill_value=layout.fill_value if v2 else layout.fill_value or 0,
                    zarr_format=layout.zarr_format,
                    attributes=dict(layout.attributes),
                    chunk_key_encoding=keys,
                    dimension_names=None if v2 else layout.dimension_names,
                )
        except OSError as error:
            raise AccessError(f"Cannot write {self.shown}: {brief(error)}.") from error

    def _swap_in(self, folder: Path) -> None:
        old = self._beside("old")
        try:
            if self.path.exists():
                self.path.rename(old)
            folder.rename(self.path)
        finally:
            if old.exists() and not self.path.exists():
                old.rename(self.path)
        shutil.rmtree(old, ignore_errors=True)


def _within(path: Path, folder: Path) -> bool:
    """By identity too, for disks that ignore letter case and for folders mounted twice."""
    if path.is_relative_to(folder):
        return True
    places = (path, *path.parents) if folder.exists() else ()
    return any(place.exists() and place.samefile(folder) for place in places)


def _why_not_replaceable(path: Path) -> str | None:
    """Only an empty folder, or a Zarr array with nothing else in it, may be replaced."""
    if not path.is_dir():
        return "it is a file, not a Zarr array"
    if not any(path.iterdir()):
        return None
    chunk_key = _chunk_key(path)
    if chunk_key is None:
        return "it is not a Zarr array"
    for parent, _, files in os.walk(path):
        for name in files:
            key = Path(parent, name).relative_to(path).as_posix()
            if not (key in _OWN_NAMES or name in _LITTER or chunk_key.fullmatch(key)):
                return f"it also holds {key}"
    return None


def _chunk_key(path: Path) -> re.Pattern[str] | None:
    """What the chunks of the array at `path` are called; None if there is no array."""
    for name in ("zarr.json", ".zarray"):
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
            metadata = json.loads((path / name).read_bytes())
            keys = metadata.get("chunk_key_encoding", {})
            prefix = ["c"] if keys.get("name") == "default" else []
            stated = keys.get("configuration", {}).get("separator")
            separator = stated or metadata.get("dimension_separator") or ("/" if prefix else ".")
            parts = prefix + [r"\d+"] * len(metadata["shape"])
            return re.compile(re.escape(separator).join(parts) or "0")
    return None
