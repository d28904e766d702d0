"""`Format`, the entry that says how one format is recognised, read and written."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pipeline.core.spec import ImageSpec
from pipeline.errors import MissingPackageError, NotFoundError
from pipeline.formats.output_format import OutputFormat, WriteOptions
from pipeline.formats.source import Source
from pipeline.storage import Folder
from pipeline.storage.output import Kind

START_BYTES = 4096

Writer = Callable[[ImageSpec, WriteOptions], OutputFormat]


@dataclass(frozen=True)
class Request:
    """A file or folder that the user wants to open, and the options that choose what is read."""

    place: Folder
    start: bytes = b""  # the file's first `START_BYTES`; empty for a folder
    member: str = ""  # the rest of the user's path within the file, such as a dataset or a series
    variable: str | None = None
    # Whether the file may refer to other files outside its own folder, or to URLs.
    allow_external: bool = False


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]  # the usual ones, in lower case
    # This must be quick, and must not need the format's library to tell that a file is another's.
    recognises: Callable[[Request], bool]
    read: Callable[[Request], Source]
    is_folder: bool = False  # whether an image is a folder, as in Zarr, and not a file
    has_members: bool = False  # whether a path may go on inside the file, as in cells.h5/raw
    extra: str | None = None  # the extra of halo-pipeline that installs `modules`
    modules: tuple[str, ...] = ()
    writers: Mapping[Kind, Writer] = field(default_factory=dict)  # by the kind of output

    def open(self, request: Request) -> Source:
        if self.extra:
            require(
                f"{request.place} is in the format {self.name}, which", self.extra, *self.modules
            )
        if request.member and not self.has_members:
            raise NotFoundError(f"The input {request.place / request.member} does not exist.")
        return self.read(request)


def require(subject: str, extra: str, *modules: str) -> None:
    """Raise an error with the install command, unless all of `modules` are installed."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise MissingPackageError(
            f"{subject} needs {', '.join(missing)}. "
            f"Install {'it' if len(missing) == 1 else 'them'}: pip install 'halo-pipeline[{extra}]'"
        )
