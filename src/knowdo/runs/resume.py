"""Making sure that a folder holds one experiment only."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from knowdo.core.calls import Json
from knowdo.core.errors import InputError, one_line
from knowdo.models.secrets import redact
from knowdo.runs.store import Store

_UNNAMED = ("probes", "model_settings", "settings")


class Mismatch(InputError):
    """The folder holds another experiment."""


def claim(store: Store, name: str, wanted: Json, folder: Path) -> None:
    """Record `wanted` in a run that has no results yet; in any other, insist that it is unchanged."""
    if store.is_empty():
        store.put(name, wanted)
    else:
        insist(store.get(name), as_stored(wanted), folder)


def as_stored(value: Json) -> Json:
    """The value as it is read back from a run."""
    stored: Json = json.loads(redact(json.dumps(value)))
    return stored


def insist(stored: Json | None, wanted: Json, folder: Path) -> None:
    for path, old, new in _differences(stored, wanted, ()):
        field = ".".join(path[1:] if len(path) > 1 and path[0] in _UNNAMED else path)
        raise Mismatch(
            f"Cannot resume {folder}: {field} was {shown(old)} and is now {shown(new)}. "
            "Restore it, or use another --out."
        )


def _differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield path, old, new
    elif path == ("probes",) and old.keys() != new.keys():
        yield path, list(old), list(new)
    else:
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), (*path, key))


def shown(value: Any) -> str:
    return "unset" if value is None else one_line(json.dumps(value, ensure_ascii=False), 80)
