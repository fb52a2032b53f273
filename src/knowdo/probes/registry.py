"""The probes, in the order in which they run and are reported."""

from typing import Any

from knowdo.probes import bandit, frequency
from knowdo.probes.base import Probe
from knowdo.probes.ucb import probe as ucb

_ALL: tuple[Probe[Any], ...] = (
    bandit.PROBE,
    frequency.PROBE,
    ucb.PROBE,
)
PROBES = {probe.name: probe for probe in _ALL}
