"""A sweep's points, and the file that lists them in its folder."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from knowdo.core.errors import InputError, one_line
from knowdo.core.settings import Settings, validated
from knowdo.files.text import read_text
from knowdo.models.secrets import redact
from knowdo.runs.options import Options
from knowdo.runs.stacks import spec
from knowdo.runs.store import SWEEP


class Point(Settings):
    value: str
    run: str
    """Its folder, within the sweep's."""
    bare: str | None = None
    """With remedies, the folder of the same audit without them."""


class Listing(Settings):
    format: Literal[1] = 1
    key: str
    points: list[Point]


@dataclass(frozen=True)
class Swept:
    listing: Listing
    runs: dict[str, Options]
    """By folder."""


def swept(options: Options) -> Swept:
    assert options.sweep
    ((key, values),) = options.sweep.items()
    runs, points = {}, []
    for value in values:
        own, name = _at(options, key, value), _folder(key, value)
        bare = None
        if options.remedies:
            bare = name if own.remedies == options.remedies else "bare"
            runs[bare], name = own.model_copy(update={"remedies": []}), f"{name}+with"
        runs[name] = own
        points.append(Point(value=redact(value), run=name, bare=bare))
    return Swept(Listing(key=key, points=points), runs)


def _at(options: Options, key: str, value: str) -> Options:
    scope, _, name = key.partition(".")
    specs, changes = [spec(given) for given in options.remedies], dict[str, object]()
    if key == "model":
        changes["model"] = value
    elif name and scope in (one.name for one in specs):
        changes["remedies"] = [
            {"name": one.name, **one.values, **({name: value} if one.name == scope else {})} for one in specs
        ]
    else:
        key = re.sub(r"-(?=[^.]*$)", "_", key)
        kept = {k: v for k, v in options.settings.items() if k.rpartition(".")[2] != key}
        changes["settings"] = {**kept, key: value}
    return options.model_copy(update={**changes, "sweep": None})


def _folder(key: str, value: str) -> str:
    """It does not depend on the other values, so a sweep can be extended."""
    name = redact(f"{key}={value}")
    if re.fullmatch(r"[a-z0-9_.=+-]{1,60}", name) and not name.endswith("."):
        return name
    slug = re.sub(r"[^A-Za-z0-9=]+", "-", name)[-50:].strip("-")
    return f"{slug}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def read_listing(folder: Path) -> Listing | None:
    if not (path := folder / SWEEP).is_file():
        return None
    try:
        values = json.loads(read_text(path, 1_000_000))
        later = values["format"] > 1
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged ({one_line(error, 80)}). Delete it and run the sweep again."
        ) from None
    if later:
        raise InputError(f"{path} is from a later knowdo. Upgrade knowdo.")
    listing = validated(Listing, values, str(path))
    if len(listing.points) < 2 or any(
        Path(n).name != n for p in listing.points for n in (p.run, p.bare or "")
    ):
        raise InputError(f"{path} is damaged. Delete it and run the sweep again.")
    return listing
