"""Loading the probes and remedies that other packages register as entry points."""

import sys
from collections.abc import Container
from importlib.metadata import entry_points
from typing import Any, TypeVar

from knowdo.core.errors import one_line

T = TypeVar("T")


def load_plugins(group: str, kind: type[T], taken: Container[str]) -> dict[str, T]:
    """The plugins in an entry-point group, sorted by name. A broken one is reported and left out."""
    found: dict[str, T] = {}
    for point in sorted(entry_points(group=group), key=lambda one: (one.name, one.value)):
        try:
            loaded: Any = point.load()
            if not isinstance(loaded, kind):
                raise TypeError(f"it is not what knowdo.plugins.{kind.__name__.lower()} returns")
            if (name := vars(loaded)["name"]) in taken or name in found:
                raise ValueError(f"the name {name} is taken")
        except Exception as error:
            package = point.dist.name if point.dist else point.value
            cause = one_line(f"{type(error).__name__}: {error}", 200)
            print(f"knowdo: Left out {point.name} of the package {package} ({cause}).", file=sys.stderr)
        else:
            found[name] = loaded
    return dict(sorted(found.items()))
