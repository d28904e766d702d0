"""TLS, which lets only the holders of a cluster's keys connect to it.

Whoever connects to a scheduler, a worker or a nanny can run code as its owner. So each cluster that
we start has TLS, with the user's keys or with throw-away ones, unless the user names another
transport. A partial set-up is refused, since Dask would silently run without TLS.
"""

import contextlib
import ssl
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import InvalidValueError, NotFoundError, PipelineWarning, brief

ROLES = ("client", "scheduler", "worker")
_FLAGS = ("--tls-ca-file", "--tls-cert", "--tls-key")


@contextlib.contextmanager
def configured(ca_file: Path | None, cert: Path | None, key: Path | None) -> Iterator[None]:
    """Check the files of the TLS flags, and configure Dask to use them within this block.

    If no file is given, the configuration is left as it is.
    """
    files = dict(zip(_FLAGS, (ca_file, cert, key), strict=True))
    if not any(files.values()):
        yield
        return
    if missing := [flag for flag, path in files.items() if path is None]:
        raise InvalidValueError(f"TLS needs {' and '.join(missing)} too.")
    for flag, path in files.items():
        if path and not path.is_file():
            raise NotFoundError(f"{flag} {path} does not exist.")
    with using(*(str(path.absolute()) for path in files.values() if path)):
        yield


@contextlib.contextmanager
def using(ca: str, cert: str, key: str) -> Iterator[None]:
    """Configure Dask for TLS within this block. Each argument is a PEM file's path or its text."""
    import dask.config

    settings: dict[str, Any] = {"require-encryption": True, "tls.ca-file": ca}
    for role in ROLES:
        settings |= {f"tls.{role}.cert": cert, f"tls.{role}.key": key}
    with dask.config.set({f"distributed.comm.{name}": value for name, value in settings.items()}):
        yield


def throw_away_keys() -> tuple[str, str, str]:
    """Make a new CA certificate, certificate and key, as PEM text for `using`."""
    from distributed import Security

    security = Security.temporary()
    return security.tls_ca_file, security.tls_client_cert, security.tls_client_key


def secured(options: Mapping[str, Any]) -> dict[str, Any]:
    """Add TLS to a local cluster's options, with the user's keys or else throw-away ones."""
    if is_declined(options):
        return {**options, "security": None}
    security = options.get("security")
    return {
        **options,
        "protocol": "tls",
        "security": security if is_set_up(ROLES, security) else True,
    }


def is_declined(options: Mapping[str, Any]) -> bool:
    """Whether the user has chosen a transport that has no TLS, such as UCX. Warn if so."""
    ucx = ("enable_tcp_over_ucx", "enable_infiniband", "enable_nvlink", "enable_rdmacm")
    unsafe = [f"{name}=true" for name in ucx if options.get(name)]
    if options.get("security") is False:
        unsafe.insert(0, "security=false")
    if (protocol := options.get("protocol")) not in (None, "tls", "tls://"):
        unsafe.insert(0, f"protocol={protocol}")
    if unsafe and is_set_up(ROLES, options.get("security")):
        raise InvalidValueError(f"TLS is set up, but {unsafe[0]} rules it out. Give only one.")
    if unsafe:
        warnings.warn(
            f"With {unsafe[0]} the cluster has no TLS, so any account that reaches it can run code "
            "as you. On a shared machine, leave the option out.",
            PipelineWarning,
            stacklevel=2,
        )
    return bool(unsafe)


def is_set_up(roles: Sequence[str], security: Any = None) -> bool:
    """Whether `security`, or else Dask's configuration, has TLS for these roles.

    A set-up that is incomplete, or whose files cannot be loaded, raises an error.
    """
    from distributed import Security

    if security is True:
        return True  # Dask makes its own certificates.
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
