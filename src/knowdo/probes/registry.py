"""The probes, in the order in which they run and are reported."""

from typing import Any

from knowdo.files.installed import installed
from knowdo.probes import bandit, faithfulness, frequency, instructions
from knowdo.probes.base import Probe
from knowdo.probes.complexity import probe as complexity
from knowdo.probes.contextual import probe as contextual
from knowdo.probes.gym import probe as gym
from knowdo.probes.length import probe as length
from knowdo.probes.premise import probe as premise
from knowdo.probes.reasoning import probe as reasoning
from knowdo.probes.routines import probe as routines
from knowdo.probes.tictactoe import probe as tictactoe
from knowdo.probes.tools import probe as tools
from knowdo.probes.trace_length import probe as trace_length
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
    routines.PROBE,
    complexity.PROBE,
    trace_length.PROBE,
    length.PROBE,
    faithfulness.PROBE,
    instructions.PROBE,
    gym.PROBE,
)
PROBES = {probe.name: probe for probe in _ALL}
PROBES |= installed("knowdo.probes", Probe, PROBES)
