"""Files behind an HTTP address. They can be read, but neither listed nor written."""

import contextlib
import dataclasses
import email.utils
import functools
import re
import threading
import urllib.parse
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline import redaction
from pipeline.errors import InvalidValueError
from pipeline.storage.folders import Entry, File, Folder, within_limit
from pipeline.storage.read_only import ReadOnly

_TIMEOUT = 15, 60  # seconds to connect, and between bytes
_MOST_WHOLE_BYTES = 2**28  # of a file on a server that cannot send a part
_local = threading.local()


@dataclass(frozen=True)
class Web(ReadOnly):
    site: str
    names: tuple[str, ...]
    query: str = field(default="", repr=False, compare=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    can_list = False

    @classmethod
    def at(cls, url: str, options: Mapping[str, Any]) -> "Web":
        if strange := options.keys() - {"headers"} or not isinstance(
            options.get("headers", {}), Mapping
        ):
            given = f", not {min(strange)}" if isinstance(strange, set) else ""
            raise InvalidValueError(f"HTTP has one option, the mapping headers{given}.")
        _check_headers(options.get("headers", {}))
        try:
            parts = urllib.parse.urlsplit(url)
            if not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise InvalidValueError(f"{url} is not an address.") from None
        if parts.username:
            pair = map(urllib.parse.unquote, (parts.username, parts.password or ""))
            options = {**options, "auth": tuple(pair)}
        names = tuple(urllib.parse.unquote(name) for name in parts.path.split("/") if name)
        site = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        return cls(site, names, parts.query, options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker learns the secrets to redact as it receives them."""
        vars(self).update(state)
        redaction.register_query(self.query)
        redaction.register_options(self.options)

    def __str__(self) -> str:
        return "/".join([self.site, *map(urllib.parse.quote, self.names)])

    def __truediv__(self, name: str) -> "Web":
        return dataclasses.replace(self, names=(*self.names, *filter(None, name.split("/"))))

    @property
    def name(self) -> str:
        return self.names[-1] if self.names else ""

    @property
    def parent(self) -> "Web":
        return dataclasses.replace(self, names=self.names[:-1])

    def resolved(self) -> Folder:
        return self

    def exists(self) -> bool:
        return self.entry() is not None

    def entry(self) -> Entry | None:
        """Not by HEAD, which a signed address does not allow."""
        with self._get(Range="bytes=0-0") as reply:
            if reply is None or "html" in reply.headers.get("Content-Type", ""):
                return None  # a page that lists a folder
            stated = reply.headers.get
            size = stated("Content-Range", "").rpartition("/")[2] or stated("Content-Length")
            if not str(size).isdecimal():
                size = len(_body(reply, _MOST_WHOLE_BYTES))
            modified, when = stated("Last-Modified", ""), 0.0
            with contextlib.suppress(ValueError):
                when = email.utils.parsedate_to_datetime(modified).timestamp()
            return Entry(self.name, int(size), zlib.crc32(stated("ETag", modified).encode()), when)

    def entries(self) -> Iterator[Entry]:
        return iter(())

    @contextlib.contextmanager
    def opened(self, key: str) -> Iterator[File | None]:
        entry = (self / key).entry()
        yield entry and _Resource(self / key, entry.size, entry.stamp)

    def read(self, key: str, most: int) -> bytes | None:
        with (self / key)._get() as reply:
            return None if reply is None else _body(reply, most)

    @contextlib.contextmanager
    def _get(self, **headers: str) -> Iterator[Any]:
        """None if there is no such file. A refusal is an error, or it would read as zeros."""
        import requests

        if not hasattr(_local, "session"):
            _local.session = requests.Session()
        with _local.session.get(
            f"{self}?{self.query}".removesuffix("?"),
            headers={**self.options.get("headers", {}), "Accept-Encoding": "identity", **headers},
            auth=self.options.get("auth"),
            timeout=_TIMEOUT,
            stream=True,
        ) as reply:
            status = reply.status_code
            if status not in (200, 206, 404, 416):
                kind = ConnectionError if status >= 500 or status in (408, 429) else OSError
                raise kind(f"the server answers {status} {reply.reason}")
            yield None if status == 404 else reply
            if status != 200:
                reply.raw.drain_conn()  # so that the connection can be used again


def _check_headers(headers: Mapping[Any, Any]) -> None:
    """Refuse a header that cannot be sent. The message never shows its value."""
    for name, value in headers.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)):
            raise InvalidValueError("A header's name must be one word, such as Authorization.")
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        if not isinstance(text, str | None):
            raise InvalidValueError(f"The value of the header {name} must be text.")
        if text and re.search(r"[\r\n]", text):
            raise InvalidValueError(
                f"The value of the header {name} holds a line break. If it was read from a file, "
                "strip the newline at its end."
            )
        if text and re.search(r"^\s|[^\t\x20-\x7e\x80-\xff]", text):
            raise InvalidValueError(
                f"The value of the header {name} starts with a space, or holds a character that "
                "HTTP cannot send. Remove that."
            )


@dataclass(frozen=True)
class _Resource:
    place: Web
    size: int
    stamp: int

    def read(self, offset: int, length: int) -> bytes:
        length = min(length, self.size - offset)
        if length <= 0:
            return b""
        if not (kept := _whole(self)):
            with self.place._get(Range=f"bytes={offset}-{offset + length - 1}") as reply:
                if reply is None or reply.status_code == 416:
                    raise ValueError("it has changed while it was read")
                if reply.status_code == 206:
                    return _body(reply, length)
                if self.size > _MOST_WHOLE_BYTES:
                    raise ValueError("the server cannot send a part of a file; download it")
                kept[:] = [_body(reply, self.size)]
        return kept[0][offset : offset + length]


@functools.lru_cache(maxsize=4)
def _whole(resource: _Resource) -> list[bytes]:
    """Holds the file, once its server has answered with all of it."""
    return []


def _body(reply: Any, most: int) -> bytes:
    pieces, size = [], 0
    for piece in reply.iter_content(2**20):
        pieces.append(piece)
        size = within_limit(size + len(piece), most)
    return b"".join(pieces)
