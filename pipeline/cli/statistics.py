"""The command that measures an image, after any steps."""

import contextlib
import json
import math
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from pipeline.cli.deployment import Cluster, deployed
from pipeline.cli.running import given_options, read_job
from pipeline.cli.terminal import DONE, show
from pipeline.errors import InvalidValueError
from pipeline.image import Image
from pipeline.image.measuring import index_for
from pipeline.jobs.options import read_options
from pipeline.util.spreadsheets import as_text
from pipeline.util.text import printable


@deployed
def stats(arguments: Namespace) -> int:
    options = read_options(given_options(arguments))
    image = read_job(arguments, options).image()
    if arguments.histogram and arguments.percentiles:
        raise InvalidValueError("Give --percentiles or --histogram, not both.")
    how: dict[str, Any] = {
        name: options[name] for name in ("device", "memory", "gpu_memory") if name in options
    }
    # Only the table goes to the standard output, so that it can be piped.
    with Cluster(options, arguments) as cluster, contextlib.redirect_stdout(sys.stderr):
        cluster.start()
        if arguments.histogram:
            table = _histogram(image, arguments.histogram, arguments.per, how)
        else:
            percentiles: Any = [q for q in (arguments.percentiles or "").split(",") if q.strip()]
            table = image.stats(percentiles, arguments.per, progress=True, **how)
    table = table.reset_index(drop=table.index.names == [None])
    if arguments.format == "json":
        rows = table.astype(object).where(table.notna() & ~table.isin([-math.inf, math.inf]), None)
        show(json.dumps(rows.to_dict("records"), indent=2))
    elif arguments.format == "csv":
        show(_with_names(table, as_text).to_csv(index=False).rstrip())
    else:
        show(_with_names(table, printable).to_string(index=False))
    return DONE


def _histogram(image: Image, bins: str, per: str | None, how: dict[str, Any]) -> Any:
    """A row for each bin of each channel and time point."""
    import pandas

    counts, edges = image.histogram(bins, per=per, progress=True, **how)  # type: ignore[arg-type]
    index, rows = index_for(image._node.spec, per), counts.reshape(-1, len(edges) - 1)
    tables = [
        pandas.DataFrame({"from": edges[:-1], "to": edges[1:], "count": each}) for each in rows
    ]
    if index is None:
        return tables[0]
    return pandas.concat(tables, keys=index, names=index.names).droplevel(-1)


def _with_names(table: Any, change: Callable[[str], str]) -> Any:
    return table.map(lambda value: change(value) if isinstance(value, str) else value)
