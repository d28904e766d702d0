"""The secrets that this process has been given: in URLs, storage options and its environment."""

import base64
import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from pipeline.internals import environment

# The login in a URL. A password may contain a slash, and a token may stand alone. The scheme may be
# followed by a single slash, because that is what is left of a URL that was parsed as a path.
URL_USER = re.compile(r"(\w\w://?)([^\s/]*|[^\s/:]*:[^\s@]*)@")
# A name in `name=value` that almost certainly belongs to a credential.
SECRET_NAME = (
    r"(?:secret|token|passw(?:or)?d|signature|credential|authorization|cookie|connection_string"
    r"|(?:access|account|api|customer|private)[_-]?key)[\w-]{0,40}"
)

_CREDENTIAL_OPTION = re.compile(r"(?i)key|secret|token|pass|header|string|cred|auth|sig")
# Options that are known to be harmless. The text of any other option counts as secret, since the
# name of a credential may be misspelt.
_PUBLIC_OPTION = re.compile(
    r"(?i)url|endpoint|region|location|profile|project|account_name|bucket|requester|access$"
    r"|verify|timeout|size|style|mode|type|class|acl|consistency|encryption$|signature_version"
)
_CREDENTIAL_VARIABLE = re.compile(
    r"(?i)(secret|token|password|passwd|[_-]key|key_id|connection_string|credential)$"
)
_ASSIGNMENT = re.compile(rf"(?i)(?:{SECRET_NAME}|\bkey)['\"]?[ \t]*[:=][ \t]*([^\n,}}]+)")
_FILE_OR_HOST = re.compile(r".*\.[a-z]{2,4}")

# Replacing a shorter secret wherever it occurs would garble ordinary words and numbers. A shorter
# one is still removed from a URL, and wherever it follows its name.
_MIN_LENGTH = 6
# The same limit for a part of a query, cookie or connection string whose name looks harmless.
_MIN_UNNAMED_LENGTH = 12

# Maps each secret to its longest run of letters and digits, which no escaping changes.
_secrets: dict[str, str] = {}
_scanned_environment: object = None


def candidates(text: str) -> list[str]:
    """The secrets that `text` may hold. The longest come first, since one may contain another."""
    _register_environment()
    text = text.lower()
    found = (secret for secret, word in _secrets.copy().items() if word in text)
    return sorted(found, key=len, reverse=True)


def register_url(url: str) -> None:
    """Register a URL's password and query. Other text is ignored."""
    if found := URL_USER.search(url):
        user, colon, password = found[2].partition(":")
        _register(password if colon else user)
        _register(password.partition("/")[2])  # URL parsers take this part for the path.
        _register_login(unquote(user), unquote(password))
    if ":/" in url:
        register_query(url.partition("?")[2])


def register_query(query: str) -> None:
    """Register a URL's query, which is all that follows its question mark."""
    _register(query)


def register_options(options: object) -> None:
    """Register the secrets in storage options, at any depth."""
    for secret in secrets_in(options):
        _register(secret)
    match options:
        case {"auth": [str(user), str(password)]}:
            _register_login(user, password)
    for name, value in _leaves(options):
        register_url(str(value))
        if name.lower().endswith("authorization") and str(value).startswith("Basic "):
            with contextlib.suppress(ValueError):
                _register(base64.b64decode(str(value)[6:]).decode().partition(":")[2])


def register_text(text: str) -> None:
    """Register what looks secret in unparsed text, because a syntax error may quote that text."""
    for word in re.split(r'[\s"]+', text):
        register_url(word.strip("',[]{}"))
    for value in _ASSIGNMENT.findall(URL_USER.sub(r"\1", text)):
        _register(value.strip(" '\"*!&"))  # YAML would strip these quotes and indicators too.


def secrets_in(options: object) -> list[str]:
    """The values in storage options that must not be shown."""
    return [
        str(value)
        for name, value in _leaves(options)
        if _is_credential(name) or (isinstance(value, str) and not _is_public(name))
    ]


def has_credentials(options: object) -> bool:
    """Whether storage options certainly hold a credential, judged by their names and URLs."""
    return any(
        _is_credential(name) or re.match(r"\w+://.*[@?]", str(value))
        for name, value in _leaves(options)
    )


def _is_credential(name: str) -> bool:
    return bool(_CREDENTIAL_OPTION.search(name.replace("signature_version", "")))


def _is_public(name: str) -> bool:
    return bool(_PUBLIC_OPTION.search(name.rpartition(".")[2]))


def _leaves(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """Yield each string or number in nested options, with a dotted name like headers.Cookie."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, name)
    elif isinstance(value, bytes):
        yield name, value.decode("latin-1")
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield name, value


def _register(secret: str) -> None:
    """Register a secret and its parts, such as the token in "Bearer TOKEN" or in "a=1&sig=SIG"."""
    found = [secret.strip()]
    if re.match(r"(?i)(bearer|basic|token) ", secret):
        found += secret.split()[1:]
    for part in re.split(r"[\s&;,]+", secret):
        name, _, value = part.partition("=")
        if value.strip("=") and _is_credential(name):
            found.append(value)
        else:
            value = value if value.strip("=") else part
            if len(value) >= _MIN_UNNAMED_LENGTH and not _FILE_OR_HOST.fullmatch(value):
                found.append(value)
    for each in (*found, *map(unquote, found)):
        if len(each) >= _MIN_LENGTH:
            _secrets[each] = max(re.split(r"[^A-Za-z0-9]", each), key=len).lower()


def _register_login(user: str, password: str) -> None:
    """Register the form in which HTTP's basic authentication sends a login."""
    _register(base64.b64encode(f"{user}:{password}".encode("latin-1", "replace")).decode())


def _register_environment() -> None:
    """Register the secrets in environment variables, if any has changed since the last call."""
    global _scanned_environment
    if (variables := environment.snapshot()) != _scanned_environment:
        for name, value in variables.items():
            _register_variable(os.fsdecode(name), os.fsdecode(value))
        _scanned_environment = variables  # This comes last, so no other thread skips too early.


@functools.cache
def _register_variable(name: str, value: str) -> None:
    if name.startswith("FSSPEC_") and value.startswith("{"):  # These are a store's options.
        with contextlib.suppress(ValueError):
            register_options(json.loads(value))
    elif _CREDENTIAL_VARIABLE.search(name) and not os.path.exists(value):  # noqa: PTH110
        _register(value)
    elif re.match(r"\w+://", value):  # A proxy's URL may hold a login.
        register_url(value.partition("?")[0])
