"""Opens HDF5 files, and follows their links only where the user allows it.

The HDF5 library never sees a path. It parses a stream of ours, so it takes no lock, and reads from
zips, buckets and web servers alike. It cannot follow a reference to another file from there, so
links are followed here, and `hdf5_readers` puts virtual datasets and external storage together.
"""

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.errors import InvalidValueError, NotFoundError
from pipeline.formats.entry import Request
from pipeline.storage import Folder, streams
from pipeline.storage.faults import retry
from pipeline.storage.references import referred

SIGNATURE = b"\x89HDF\r\n\x1a\n"
SUFFIXES = ".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".mat", ".emd"
_LEAST_USER_BLOCK = 512
_MOST_LINKS = 16  # in a row, as in the library


def is_hdf5(request: Request) -> bool:
    """Look for the signature at the start, and after a user block of any valid size."""
    offset, start = _LEAST_USER_BLOCK, request.start
    offsets = [0, *(offset << n for n in range(len(start).bit_length()))]
    if any(start.startswith(SIGNATURE, each) for each in offsets):
        return True
    if not request.place.name.lower().endswith(SUFFIXES):
        return False
    with streams.opened(request.place) as file:
        later = (offset << n for n in range((file.size // offset).bit_length()))
        return any(retry(file.read, each, len(SIGNATURE)) == SIGNATURE for each in later)


@functools.cache
def register_filters() -> None:
    """Give h5py hdf5plugin's filters, in place of any others.

    Once netCDF4 is imported, h5py finds its filters, which are built for another HDF5 and fail.
    """
    import hdf5plugin

    hdf5plugin.register(force=True)


@contextlib.contextmanager
def opened(file: Folder) -> Iterator[Any]:
    """Yield the `h5py.File`. Reach its objects through `Files.find`, or `refuse_references`."""
    import h5py

    register_filters()
    with streams.streamed(file) as stream:
        try:
            root = h5py.File(stream, "r", locking=False, rdcc_nbytes=0)
        except OSError as error:
            if sizes := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", str(error)):
                size = stream.seek(0, os.SEEK_END)
                needed = size + int(sizes[2]) - int(sizes[1])
                raise ValueError(
                    f"it is cut short: {size:,} bytes, of at least {needed:,}"
                ) from error
            raise
        with root:
            yield root


def links(root: Any) -> list[tuple[str, Any]]:
    """List the path of every link in a file, with h5py's description of it. None is followed."""
    found: list[tuple[str, Any]] = []
    root.visititems_links(lambda path, link: found.append((path, link)))
    return found


def is_elsewhere(dataset: Any) -> bool:
    """Whether a dataset's values are in other datasets or files.

    Ask this before its shape, for which the library may try to open those.
    """
    return bool(dataset.is_virtual or dataset.external)


def refuse_references(root: Any, file: Folder) -> None:
    """Refuse a file that refers to any other. Another library can then safely walk all of it."""
    import h5py

    for path, link in links(root):
        node = root[path] if isinstance(link, h5py.HardLink) else None
        if isinstance(link, h5py.ExternalLink) or (
            isinstance(node, h5py.Dataset) and is_elsewhere(node)
        ):
            raise InvalidValueError(
                f"{file} takes {path} from another file or dataset, which is only read in plain "
                "HDF5."
            )


class Found(NamedTuple):
    file: Folder
    path: str  # in that file, through hard links only
    node: Any  # the h5py group or dataset


class Files:
    """The file that the user named, and those that it refers to."""

    def __init__(self, file: Folder, *, allow_external: bool = False) -> None:
        self.file, self._allow_external = file, allow_external
        self.others: dict[Folder, None] = {}  # the files that have been referred to, in order
        self._open: dict[Folder, Any] = {}

    @contextlib.contextmanager
    def root(self, file: Folder) -> Iterator[Any]:
        """Yield a file's root group. The contexts inside this one share the open file."""
        if file in self._open:
            yield self._open[file]
            return
        with opened(file) as self._open[file]:
            try:
                yield self._open[file]
            finally:
                del self._open[file]

    @contextlib.contextmanager
    def find(self, path: str, file: Folder | None = None) -> Iterator[Found]:
        """Yield the group or dataset at `path`, following soft and external links."""
        import h5py

        file, names, hops = file or self.file, path.split("/"), 0
        wanted = file / path.strip("/")
        with contextlib.ExitStack() as stack:
            node, here = stack.enter_context(self.root(file)), "/"
            while names:
                if (name := names.pop(0)) in ("", "."):
                    continue
                is_there = isinstance(node, h5py.Group) and node.id.links.exists(name.encode())
                if not is_there:
                    linked = f" It needs {file}{posixpath.join(here, name)}." * bool(hops)
                    raise NotFoundError(f"The input {wanted} does not exist.{linked}")
                if isinstance(link := node.get(name, getlink=True), h5py.HardLink):
                    node, here = node[name], posixpath.join(here, name)
                    continue
                if (hops := hops + 1) > _MOST_LINKS:
                    raise ValueError(f"the links to {path} go round in a circle")
                if is_external := isinstance(link, h5py.ExternalLink):
                    file = self.named_by(file, link.filename)
                if is_external or link.path.startswith("/"):
                    node, here = stack.enter_context(self.root(file)), "/"
                names[:0] = link.path.split("/")
            yield Found(file, here, node)

    def named_by(self, file: Folder, name: str) -> Folder:
        """Locate a file that `file` refers to.

        A relative name counts from the folder of `file`. The library would also search the working
        directory and the prefixes in its environment variables, which may differ between workers.
        """
        other = referred(self.file, file, name, allow_external=self._allow_external)
        self.others[other] = None
        return other
