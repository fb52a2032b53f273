"""Every probe, in the order in which probes run and are reported."""

from typing import Any

from knowdo.data.entry_points import load_plugins
from knowdo.probes import (
    bandit,
    complexity,
    contextual,
    faithfulness,
    frequency,
    gym,
    instructions,
    length,
    reasoning,
    routines,
    tictactoe,
    trace_length,
)
from knowdo.probes.base import Probe
from knowdo.probes.premise import probe as premise
from knowdo.probes.rules import probe as rules
from knowdo.probes.tools import probe as tools
from knowdo.probes.ucb import probe as ucb

_ALL: tuple[Probe[Any], ...] = (
    bandit.PROBE,
    frequency.PROBE,
    ucb.PROBE,
    contextual.PROBE,
    tictactoe.PROBE,
    tools.PROBE,
    premise.PROBE,
    reasoning.PROBE,
    rules.PROBE,
    routines.PROBE,
    complexity.PROBE,
    trace_length.PROBE,
    length.PROBE,
    faithfulness.PROBE,
    instructions.PROBE,
    gym.PROBE,
)
PROBES = {probe.name: probe for probe in _ALL}
PROBES |= load_plugins("knowdo.probes", Probe, PROBES)
