"""Files behind an HTTP address. They can be read, but neither listed nor written.

Only a 404 means that a file is absent. Any other answer is either the file or an error, since an
absent chunk reads as the fill value.
"""

import contextlib
import dataclasses
import email.utils
import functools
import hashlib
import re
import threading
import time
import urllib.parse
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline import redaction
from pipeline.errors import InvalidValueError
from pipeline.storage.folders import MAY_BE_ABSENT, Entry, File, Folder, within_limit
from pipeline.storage.read_only import ReadOnly
from pipeline.util import transfers

_TIMEOUT = 15, 60  # seconds to connect, and between bytes
_MAX_WHOLE_BYTES = 2**28  # the largest file that is read from a server without range requests
# Up to this size an unwanted body is read to its end. Closing the connection is cheaper beyond it.
_MAX_DRAINED_BYTES = 2**16
_SNIFFED_BYTES = 1024
_PIECE_BYTES = 2**18  # of a body; each counts as progress
_FIRST_TAG = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|<\?xml[^>]*>|(?><!--.*?-->))*+<(!doctype html|\w+)[\s>/]",
    re.IGNORECASE | re.DOTALL,
)
_PAGE_TAGS = {b"!doctype html", b"html", b"head", b"body", b"script", b"meta", b"form", b"title"}
# Tags so short that raw pixels might spell them.
_SHORT_TAGS = {b"a", b"p", b"h1", b"h2", b"br", b"div", b"pre"}
# The fields of a presigned URL for S3, Google Cloud Storage, CloudFront or Azure.
_SIGNATURE = re.compile(r"(^|&)(X-Amz-Signature|X-Goog-Signature|Signature|sig)=")
_SIGNING_FIELD = re.compile(
    r"(X-Amz-[\w-]+|X-Goog-[\w-]+|AWSAccessKeyId|GoogleAccessId|Key-Pair-Id|Policy|Signature"
    r"|Expires|x-amz-security-token|sig|s[eprtv]|spr|sk(oid|tid|[estv]))="
)
_local = threading.local()


class _WebPageError(PermissionError):
    """The server has sent an HTML page, such as a login form, in place of a file."""


@dataclass(frozen=True)
class Web(ReadOnly):
    """An HTTP address. Equality includes the query and credentials, though `str` shows neither."""

    site: str
    names: tuple[str, ...]
    query: str = field(default="", repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    located: float = field(default_factory=time.time, repr=False, compare=False)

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
        """Unpickle, and register the secrets so that this process redacts them too."""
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

    @property
    def query_digest(self) -> str | None:
        """A digest that is recorded in place of the query, since that may hold a secret.

        It leaves out the signature of a presigned URL, which has to be renewed for a long job.
        """
        fields = self.query.split("&")
        if _SIGNATURE.search(self.query):
            fields = [each for each in fields if not _SIGNING_FIELD.match(each)]
        text = "&".join(fields)
        return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None

    def exists(self) -> bool:
        try:
            return self._resource() is not None
        except _WebPageError:
            return True

    def entry(self) -> Entry | None:
        """Return the file's entry. A web page gives None, since servers send one for a folder."""
        with contextlib.suppress(_WebPageError):
            if resource := self._resource():
                return resource.entry
        return None

    def is_file(self) -> bool:
        return self._resource() is not None

    def entries(self) -> Iterator[Entry]:
        return iter(())

    @contextlib.contextmanager
    def opened(self, key: str) -> Iterator[File | None]:
        yield (self / key)._resource()

    def read(self, key: str, most: int) -> bytes | None:
        with (self / key)._get() as reply:
            return None if reply is None else b"".join(_body(reply, most))

    def _resource(self) -> "_Resource | None":
        """Look the file up, or return None if it is absent.

        This requests the first bytes, because a signed URL does not allow HEAD.
        """
        with self._get(Range=f"bytes=0-{_SNIFFED_BYTES - 1}") as reply:
            if reply is None:
                return None
            # With a content encoding, sizes and ranges are those of the encoded file.
            has_ranges = reply.headers.get("Content-Encoding", "identity") == "identity"
            size = _stated_size(reply) if has_ranges else None
            if has_ranges and reply.status_code != 416:
                _refuse_page(reply, next(reply.iter_content(_SNIFFED_BYTES), b""))
        if size is None:
            with self._get() as reply:
                if reply is None:
                    raise ValueError("it has changed while it was read")
                size = sum(map(len, _body(reply, _MAX_WHOLE_BYTES)))
        # A file with no validator counts as new each time its URL is given, so that no cache
        # serves what an earlier `open` has read.
        stamp = _stamp(reply)
        modified = 0.0 if stamp else self.located
        with contextlib.suppress(KeyError, ValueError):
            modified = email.utils.parsedate_to_datetime(reply.headers["Last-Modified"]).timestamp()
        return _Resource(self, Entry(self.name, size, stamp, modified), has_ranges)

    @contextlib.contextmanager
    def _get(self, **headers: str) -> Iterator[Any]:
        """Send a GET request, and yield the reply, or None if there is no such file."""
        import requests

        if not hasattr(_local, "session"):
            _local.session = requests.Session()
            _local.session.hooks["response"].append(_skip_redirect_body)
        with _local.session.get(
            f"{self}?{self.query}".removesuffix("?"),
            headers={**self.options.get("headers", {}), "Accept-Encoding": "identity", **headers},
            auth=self.options.get("auth"),
            timeout=_TIMEOUT,
            stream=True,
        ) as reply:
            status = reply.status_code
            if status in (401, 403):
                hint = f". {MAY_BE_ABSENT}" if status == 403 else ""
                raise PermissionError(f"the server answers {status} {reply.reason}{hint}")
            if status not in (200, 404, *((206, 416) if "Range" in headers else ())):
                kind = ConnectionError if status >= 500 or status in (408, 429) else OSError
                raise kind(f"the server answers {status} {reply.reason}")
            if status == 404 and reply.history:
                path = urllib.parse.unquote(urllib.parse.urlsplit(reply.url).path)
                if path.rstrip("/").rpartition("/")[2] != self.name:
                    raise _WebPageError(
                        "the server redirects to a page that does not exist. If it wants a login, "
                        "give the credentials in the option headers"
                    )
            yield None if status == 404 else reply
            _release(reply)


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
    entry: Entry
    has_ranges: bool  # False if range requests are useless, as with a content encoding
    version = None

    @property
    def size(self) -> int:
        return self.entry.size

    def read(self, offset: int, length: int) -> bytes:
        length = min(length, self.size - offset)
        if length <= 0:
            return b""
        if not (kept := _whole(self)):
            span = f"{offset}-{offset + length - 1}"
            with self.place._get(**{"Range": f"bytes={span}"} if self.has_ranges else {}) as reply:
                if reply is None or reply.status_code == 416:
                    raise ValueError("it has changed while it was read")
                if reply.status_code == 206:
                    sent = reply.headers.get("Content-Range", "")
                    if sent not in (f"bytes {span}/{self.size}", f"bytes {span}/*"):
                        raise ValueError(
                            f"the server sends {sent!r} when asked for bytes {span}/{self.size}"
                        )
                    return self._checked(reply, b"".join(_body(reply, length)), length)
                if self.size > _MAX_WHOLE_BYTES:
                    raise ValueError("the server cannot send a part of a file; download it")
                kept[:] = [self._checked(reply, b"".join(_body(reply, self.size)), self.size)]
        return kept[0][offset : offset + length]

    def _checked(self, reply: Any, data: bytes, length: int) -> bytes:
        stamps = {self.entry.stamp, _stamp(reply)} - {0}
        if len(data) != length or len(stamps) > 1:
            raise ValueError("it has changed while it was read")
        return data


@functools.lru_cache(maxsize=4)
def _whole(resource: _Resource) -> list[bytes]:
    """Return a list that caches the file's content, once its server has sent all of it."""
    return []


def _stamp(reply: Any) -> int:
    """Return a hash of the ETag or Last-Modified header. It is 0 only if there is neither."""
    validator = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
    return (zlib.crc32(validator.encode()) or 1) if validator else 0


def _stated_size(reply: Any) -> int | None:
    """Return the size of the whole file, from the reply to a request for its first bytes."""
    header = "Content-Length" if reply.status_code == 200 else "Content-Range"
    size = reply.headers.get(header, "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def _body(reply: Any, most: int) -> Iterator[bytes]:
    """Yield the reply's body, and fail if it exceeds `most` bytes.

    urllib3 decompresses a content encoding piece by piece, so the limit bounds that too.
    """
    start, size, length = b"", 0, reply.raw.length_remaining
    for piece in reply.iter_content(_PIECE_BYTES):
        if size < _SNIFFED_BYTES and reply.status_code == 200:
            _refuse_page(reply, start := start + piece[:_SNIFFED_BYTES])
        size = within_limit(size + len(piece), most)
        transfers.has_received(size / length if length else 0)
        yield piece


def _refuse_page(reply: Any, start: bytes) -> None:
    """Raise `_WebPageError` if the body, which begins with `start`, is an HTML page.

    The content decides, because many servers label any file without a suffix as text/html.
    """
    tag = found[1].lower() if (found := _FIRST_TAG.match(start)) else None
    is_html = "html" in reply.headers.get("Content-Type", "")
    if tag in _PAGE_TAGS or (is_html and tag in _SHORT_TAGS):
        raise _WebPageError(
            "the server sends a web page in place of the file. If it wants a login, "
            "give the credentials in the option headers"
        )


def _skip_redirect_body(reply: Any, **_: Any) -> None:
    """Discard the body of a redirect, which requests would decompress whole into memory."""
    if reply.is_redirect:
        _release(reply)


def _release(reply: Any) -> None:
    """Close a reply. A short body is read first, which keeps the connection open for reuse."""
    if (reply.raw.length_remaining or 0) <= _MAX_DRAINED_BYTES:
        with contextlib.suppress(Exception):  # nothing depends on these bytes
            reply.raw.read(_MAX_DRAINED_BYTES, decode_content=True)
    reply.close()
