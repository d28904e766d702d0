"""A loopback address for tests whose connection must fail, or must never be made."""

import atexit
import socket

# The socket never listens, so connections are refused. Being bound, it keeps other programs off
# the port for as long as the tests run.
_SOCKET = socket.socket()
_SOCKET.bind(("127.0.0.1", 0))
atexit.register(_SOCKET.close)

CLOSED = f"127.0.0.1:{_SOCKET.getsockname()[1]}"


def with_closed_port(text):
    """Replace the word CLOSED by the address.

    Parameters spell it as that word, because a test must have the same id in every process.
    """
    return text.replace("CLOSED", CLOSED)
