"""`knowdo serve`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from knowdo.cli import options as o
from knowdo.core.extras import require


def serve(
    upstream: Annotated[
        str | None,
        Option(metavar="URL", help="The API behind the guard. Default: the configuration's model."),
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="Serve hf:NAME, gguf:FILE or py:module:function instead."),
    ] = None,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8400,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs KNOWDO_API_KEY.")
    ] = "127.0.0.1",
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The guard.toml that fix wrote, or your own.")
    ] = None,
    with_: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="REMEDY",
            autocompletion=o.remedy_names,
            help="A remedy, in place of the configuration's; repeatable.",
        ),
    ] = None,
    set_: o.Set = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The folder of the state and the trail. Default: runs/guard.")
    ] = None,
    workers: Annotated[int, Option(metavar="N", min=1, max=64, help="Processes, which share one state.")] = 1,
) -> None:
    """Run remedies in front of a model, as a proxy."""
    require("serve", "Serving")
    from knowdo.api import serving
    from knowdo.guard.setup import GuardOptions

    if not serving.serve(
        GuardOptions(model, upstream, config, with_ or None, o.settings(set_), out), host, port, workers
    ):
        raise Exit(2)
