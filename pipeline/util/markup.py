"""HTML for notebooks. Any text may come from a file, so all of it is escaped here."""

import base64
import html
from collections.abc import Iterable

from pipeline.redaction import redacted
from pipeline.util.text import printable

_CELL = "text-align:left;vertical-align:top;padding:2px 12px 2px 0;border:0;background:none"


def escaped(text: object) -> str:
    """Escape text for HTML, including dollar signs, which Jupyter would take for a formula."""
    return html.escape(printable(redacted(str(text)))).replace("$", "<span>$</span>")


def card(title: str, rows: Iterable[tuple[str, object]], figure: str = "") -> str:
    """Return a titled table with the HTML `figure` beside it. A list gets a line for each item."""

    def row(name: str, value: object) -> str:
        lines = "<br>".join(map(escaped, value if isinstance(value, list) else [value]))
        return (
            f'<tr style="background:none"><th style="{_CELL};opacity:.65;font-weight:normal">'
            f'{escaped(name)}</th><td style="{_CELL};overflow-wrap:anywhere">{lines}</td></tr>'
        )

    table = "".join(row(name, value) for name, value in rows)
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:8px 24px;align-items:flex-start">'
        f'<div style="max-width:38em"><b>{escaped(title)}</b>'
        f'<table style="margin:4px 0;border:0;border-collapse:collapse">{table}</table></div>'
        f"{figure}</div>"
    )


def captioned(markup: str, caption: str) -> str:
    text = f'<div style="font-size:85%;opacity:.65;max-width:22em">{escaped(caption)}</div>'
    return f"<div>{markup}{text}</div>"


def picture(png: bytes) -> str:
    return f'<img alt="thumbnail" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
