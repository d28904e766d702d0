"""Removes secrets from text.

Registered secrets are found however they are escaped. Others are found by patterns.
"""

import functools
import html
import json
import re
from collections.abc import Mapping
from typing import Any

from pipeline.redaction import registry

MASK = "***"

_URL_QUERY = re.compile(r"(\w\w:/[^\s?]*)\?(?:[^\s'\"]|['\"](?=\w))*")
_VALUE = r"""(?:(?<=')[^'\n]+|(?<=")[^"\n]+|[^\s'"&;,)}]+)"""
# The first group of each pattern is kept, and the rest of the match is masked.
_SECRET_PATTERNS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(\s/[^\s?]*\?)[\w.%-]+=[^\s'\"]*",  # a request's path, as HTTP libraries quote it
        rf"(?<!/)({registry.SECRET_NAME}(?:=b?['\"]?|['\"]: ?b?['\"])){_VALUE}",
        r"((?<![\w/.-])(?:authorization|cookie|x-amz-security-token): ?)[^\n'\"}]+",
        r"(\bBearer )[\w.~+/=-]{8,}",
        r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)[\w\s\\+/=]+",
        r"()(?-i:\bA[KS]IA[A-Z0-9]{16}\b)",  # an AWS access key
    )
)


def redacted(text: str, *, mark_urls: bool = False) -> str:
    """Return `text` with `MASK` in place of each secret.

    A URL loses its login and its query. With `mark_urls`, `MASK` shows where they were.
    """
    for secret in registry.candidates(text):
        text = _spellings(secret).sub(MASK, text)
    text = without_url_credentials(text, mark=mark_urls)
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def without_url_credentials(text: str, *, mark: bool = False) -> str:
    """Remove only the logins and queries of URLs.

    This is for an address that has to be opened again, as in a record. `redacted` would spoil one
    whose bucket or folder happens to be spelt like a password.
    """
    text = registry.URL_USER.sub(rf"\1{MASK}@" if mark else r"\1", text)
    return _URL_QUERY.sub(rf"\1?{MASK}" if mark else r"\1", text)


def redacted_data(value: Any) -> Any:
    """Copy JSON data with each string redacted. Redacting the JSON text could break its syntax."""
    if isinstance(value, Mapping):
        return {key: redacted_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted_data(item) for item in value]
    return redacted(value) if isinstance(value, str) else value


@functools.cache
def _spellings(secret: str) -> re.Pattern[str]:
    """A pattern that matches the secret with any of its characters escaped."""
    return re.compile("".join(map(_character_spellings, secret)), re.IGNORECASE)


@functools.cache
def _character_spellings(character: str) -> str:
    """A pattern for a character as it is, and as a URL, Python, JSON, HTML or a shell writes it."""
    if character.isascii() and character.isalnum():
        return character
    utf8 = character.encode(errors="surrogatepass")
    forms = {character, html.escape(character), f"&#{ord(character)};"}
    forms |= {repr(utf8)[2:-1], ascii(character)[1:-1], json.dumps(character)[1:-1]}
    forms |= {" ": {"+"}, "'": {"'\"'\"'", "&apos;"}}.get(character, set())
    # Text that is quoted again has its backslashes doubled, or its percent signs encoded.
    patterns = [
        r"\\{0,3}" + re.escape(form).replace(r"\\", r"\\{1,4}")
        for form in sorted(forms, key=len, reverse=True)
    ]
    encoded = "".join(f"%(?:25){{0,2}}{byte:02x}" for byte in utf8)
    return f"(?:{'|'.join([encoded, *patterns])})"
