"""The logs of particular agents, benchmarks and frameworks, one to a module."""

from knowdo.traces.agents.atif import AtifFormat
from knowdo.traces.agents.claude_code import ClaudeCodeFormat
from knowdo.traces.agents.codex import CodexFormat
from knowdo.traces.agents.codex_exec import CodexExecFormat
from knowdo.traces.agents.openhands import OpenHandsFormat, OpenHandsSdkFormat
from knowdo.traces.agents.pi import PiFormat
from knowdo.traces.agents.pydantic_ai import PydanticAiFormat
from knowdo.traces.agents.swe_agent import MiniSweAgentFormat, SweAgentFormat
from knowdo.traces.agents.tau2 import Tau2Format
from knowdo.traces.formats import RecordFormat

AGENT_FORMATS: tuple[type[RecordFormat], ...] = (
    ClaudeCodeFormat,
    CodexFormat,
    CodexExecFormat,
    PiFormat,
    OpenHandsFormat,
    OpenHandsSdkFormat,
    PydanticAiFormat,
    AtifFormat,
    Tau2Format,
    MiniSweAgentFormat,
    SweAgentFormat,
)
