"""Plant a secret, and search for it in everything that a job shows or leaves."""

import base64
import traceback
import uuid
from pathlib import Path


class Token(str):
    """A secret that can be recognised even after it has been escaped or encoded."""

    @classmethod
    def random(cls):
        """Return a new token, which no earlier test can have registered for redaction."""
        return cls(f"{uuid.uuid4().hex[:10]}/+{uuid.uuid4().hex[:10]}")

    def is_in(self, *things):
        """Look for either end of the token, since the signs in its middle may be escaped."""
        text = " ".join(map(str, things)).lower()
        in_login = base64.b64encode(f"me:{self}".encode()).decode().lower()[4:16]
        return self[:8] in text or self[-8:] in text or in_login in text


def written():
    """Return the name and bytes of each file in this folder, except the test's own job file."""
    files = (path for path in Path().rglob("*") if path.is_file() and path.name != "job.yaml")
    return {str(path): path.read_bytes() for path in files}


def shown(error):
    """Return all that Python, a notebook or a debugger would show of an exception."""
    chain = [error]
    while earlier := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(earlier)
    return "".join(traceback.format_exception(error)) + repr([(e, e.args) for e in chain])


def quote_credentials(request):
    """An objection for a `web_server.Server` that repeats credentials, as careless servers do.

    It refuses each path that contains `server.refuses`, and its reason quotes the credentials with
    no label that would mark them as secret. `server.got` keeps those of the last request.
    """
    server, headers = request.server, request.headers
    login = headers.get("Authorization", "").rpartition(" ")[2]
    if headers.get("Authorization", "").startswith("Basic"):
        login += " " + base64.b64decode(login).decode().partition(":")[2]
    signature = request.path.partition("?")[2].rpartition("=")[2]
    others = (headers.get(name, "") for name in ("X-Lab", "X-Amz-Security-Token"))
    server.got = got = " ".join([signature, login, *others])
    if server.refuses and server.refuses in request.path:
        return 400, f"no good: {got}"
    return None
