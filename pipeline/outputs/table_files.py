"""The file that a table is written to, and the checks that keep it from destroying any data."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import AccessError, InvalidValueError, OutputExistsError, StoreError
from pipeline.formats.tables import TABLE_FORMATS, TableFormat
from pipeline.storage import Disk, Folder, files, streams
from pipeline.storage.faults import retry, wrap_errors
from pipeline.storage.read_only import ReadOnly
from pipeline.storage.side_files import check_outside

if TYPE_CHECKING:
    import pandas

_START = 512  # the bytes by which a file's format is told


def is_table(path: object) -> bool:
    return str(path).lower().endswith(tuple(TABLE_FORMATS))


@dataclass(frozen=True)
class TableFile:
    """A file on a disk or in an object store. Its suffix decides its format."""

    place: Folder

    def __post_init__(self) -> None:
        if isinstance(self.place, ReadOnly):
            raise InvalidValueError(f"Cannot write {self.place}: it can only be read.")
        if not is_table(self.place):
            raise InvalidValueError(f"The table {self.place} must end in .csv or .parquet.")

    @property
    def _format(self) -> TableFormat:
        return TABLE_FORMATS[f".{self.place.name.rpartition('.')[2].lower()}"]

    def check(self, images: Sequence[Folder], *, overwrite: bool) -> None:
        """Refuse the place unless it is outside the `images`, and free or holds such a table."""
        around = {each for image in images for each in image.parent.lineage()}
        # A label image or a well is only a part of the store that holds it.
        stores = [each for each in around if each.name.lower().endswith(".zarr")]
        with wrap_errors(AccessError, "write", self.place):
            check_outside(self.place, "table", [*images, *stores])
            real = self.place.resolved()
            if isinstance(real, Disk):
                folder = next(str(each) for each in real.parent.lineage() if each.exists())
                if not (Path(folder).is_dir() and os.access(folder, os.W_OK | os.X_OK)):
                    raise AccessError(
                        f"Cannot write {self.place}: {folder} is not a folder that can be written."
                    )
            if not real.exists():
                return
            if objection := self._objection(real):
                raise OutputExistsError(
                    f"Will not overwrite {self.place}: {objection}. Move it away yourself."
                )
        if not overwrite:
            raise OutputExistsError(
                f"The table {self.place} exists. Choose another path, or use --overwrite."
            )

    def _objection(self, real: Folder) -> str | None:
        if not real.entry():
            return "it is not a file"
        if isinstance(real, Disk) and not (
            real.path.stat().st_mode & 0o222 and os.access(real.text, os.W_OK)
        ):
            return "it is read-only"
        with streams.opened(real) as file:
            start = streams.exactly(file, 0, min(file.size, _START))
        is_one = not start or self._format.is_start(start)
        return None if is_one else f"it is not a {self._format.name} file"

    def probe(self) -> None:
        """Find out whether an object store lets us write here, which only trying can show."""
        if self.place.is_remote:
            with wrap_errors(AccessError, "write", self.place):
                self.place.parent.write(key := f".probe-{uuid.uuid4().hex}", b"")
                self.place.parent.remove([key])

    def write(self, table: "pandas.DataFrame") -> None:
        with self.writing(table):
            pass

    @contextlib.contextmanager
    def writing(self, table: "pandas.DataFrame") -> Iterator[Disk]:
        """Yield the table as a temporary file. It takes its place if the block ends well."""
        real = self.place.resolved()
        folder, temporary = real.parent, real.parent.temporary()
        with wrap_errors(StoreError, "write", self.place):
            try:
                folder.make([*folder.lineage()][-1])
                with Path(temporary).open("xb") as file:
                    self._format.write(table, file)
                files.write(temporary, b"", sync=True)
                yield Disk(temporary)
                retry(folder.put_file, real.name, temporary)
                folder.settle([real.name])
            finally:
                files.remove(temporary)
