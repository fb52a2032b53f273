"""`knowdo serve`, the guard as a proxy, and `knowdo migrate`, which moves its state to PostgreSQL."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from knowdo.cli import options as o
from knowdo.core.errors import InputError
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
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="The port to listen on; 0 picks a free one.")
    ] = 8400,
    host: Annotated[
        str,
        Option(metavar="ADDRESS", help="The address to listen on. Any but loopback needs KNOWDO_API_KEY."),
    ] = "127.0.0.1",
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The guard.toml that fix wrote, or your own.")
    ] = None,
    rules: Annotated[
        Path | None, Option(metavar="FILE", help="A rules.toml to enforce. It is reloaded when it changes.")
    ] = None,
    with_: Annotated[
        list[str] | None,
        Option(
            "--with",
            metavar="REMEDY",
            autocompletion=o.complete_remedy,
            help="A remedy, in place of the configuration's; repeatable.",
        ),
    ] = None,
    set_: o.Set = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The folder of the state and the decision log. Default: runs/guard."),
    ] = None,
    workers: Annotated[
        int, Option(metavar="N", min=1, max=64, help="The number of processes. They share one state.")
    ] = 1,
) -> None:
    """Enforce rules and run remedies in front of a model, as a proxy."""
    require("serve", "Serving")
    from knowdo.api import guard
    from knowdo.guard.setup import GuardOptions

    options = GuardOptions(model, upstream, config, with_ or None, o.parse_settings(set_), out, rules)
    if not guard.serve(options, host, port, workers):
        raise Exit(2)


def migrate(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A stopped guard's folder, or its guard.db.")],
    as_json: o.AsJson = False,
) -> None:
    """Copy a guard's state into the PostgreSQL database that KNOWDO_DATABASE_URL names."""
    from knowdo.data import guard_db, guard_postgres
    from knowdo.data.files import expand_user

    database, given = guard_postgres.from_environment(), expand_user(folder)
    path = given / guard_db.FILE if given.is_dir() else given
    if not path.is_file():
        raise InputError(
            f"There is no {guard_db.FILE} there. Name the folder that the guard had as its --out."
        )
    rows = guard_postgres.copy_from(path, database)
    if as_json:
        o.print_json({"format": 1, "copied": rows is not None, "rows": rows or {}})
    elif rows is None:
        print("This state was copied before. Nothing has changed.")
    else:
        print(f"Copied {rows['decisions']:,} decision(s), and all that the guard has learned.")
