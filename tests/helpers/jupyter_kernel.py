"""A real Jupyter kernel that runs cells."""

import contextlib

import pytest


@contextlib.contextmanager
def running_kernel(folder):
    """Start a kernel in the folder, and yield its manager and a function that runs a cell."""
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=folder)

    def run(code, on_display=lambda text: None):
        """Return the cell's error, or an empty string, and the texts of its displays."""
        shown = []

        def hear(message):
            if "display_data" in message["msg_type"]:
                shown.append(message["content"]["data"]["text/html"])
                on_display(shown[-1])

        reply = client.execute_interactive(code, output_hook=hear, timeout=200, stop_on_error=False)
        return " ".join(reply["content"].get(key, "") for key in ("ename", "evalue")).strip(), shown

    try:
        yield manager, run
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
