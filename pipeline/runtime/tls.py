"""TLS is set up whole or refused. Dask would take a part of it for none, and say nothing."""

import contextlib
import ssl
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import InvalidValueError, NotFoundError, brief

ROLES = ("client", "scheduler", "worker")
_FLAGS = ("--tls-ca-file", "--tls-cert", "--tls-key")


@contextlib.contextmanager
def configured(ca_file: Path | None, cert: Path | None, key: Path | None) -> Iterator[None]:
    """Within this, all that Dask starts or joins uses these files. With none, nothing changes."""
    files = dict(zip(_FLAGS, (ca_file, cert, key), strict=True))
    if not any(files.values()):
        yield
        return
    if missing := [flag for flag, path in files.items() if path is None]:
        raise InvalidValueError(f"TLS needs {' and '.join(missing)} too.")
    for flag, path in files.items():
        if path and not path.is_file():
            raise NotFoundError(f"{flag} {path} does not exist.")
    import dask.config

    ca, *own = (str(path.absolute()) for path in files.values() if path)
    settings: dict[str, Any] = {"require-encryption": True, "tls.ca-file": ca}
    for role in ROLES:
        settings |= dict(zip((f"tls.{role}.cert", f"tls.{role}.key"), own, strict=True))
    with dask.config.set({f"distributed.comm.{name}": value for name, value in settings.items()}):
        yield


def is_set_up(roles: Sequence[str], security: Any = None) -> bool:
    """Whether `security`, or else Dask's configuration, has TLS for these roles."""
    from distributed import Security

    if security is True:
        return True  # Dask makes its own certificates
    security = security if isinstance(security, Security) else Security()
    settings = {role: security.get_tls_config_for_role(role) for role in roles}
    stated = [each[name] for each in settings.values() for name in ("ca_file", "cert", "key")]
    if not (any(stated) or security.require_encryption):
        return False
    for role, each in settings.items():
        if not (each["ca_file"] and each["cert"]):
            lacking = f"the {role}'s certificate" if each["ca_file"] else "a CA file"
            raise InvalidValueError(f"TLS is only partly set up: it lacks {lacking}.")
        try:
            security.get_connection_args(role)
        except (OSError, ssl.SSLError) as error:
            raise InvalidValueError(
                f"The {role}'s TLS certificate, its key or the CA file cannot be loaded: "
                f"{brief(error)}"
            ) from error
    return True
