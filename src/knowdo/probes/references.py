"""Showing an agent beside the classical policies that had the same luck."""

from collections.abc import Mapping

import numpy as np

from knowdo.core.results import Estimate, Figure, Table

_CURVE_POINTS = 50


def side(difference: Estimate) -> str:
    if difference.above(0):
        return "above"
    return "below" if difference.below(0) else "not shown to differ from"


def beside(
    metrics: Mapping[str, Figure], baselines: Mapping[str, Mapping[str, Figure]], caption: str
) -> Table:
    columns = tuple(baselines["random"])
    return Table(
        "Beside classical policies",
        ("", *columns),
        tuple(
            (name, *(Figure(row[column].estimate, share=row[column].share) for column in columns))
            for name, row in {"this agent": metrics, **baselines}.items()
        ),
        caption,
    )


def curve_steps(horizon: int) -> list[int]:
    return sorted(set(np.linspace(0, horizon - 1, _CURVE_POINTS).round().astype(int).tolist()))
