"""What a call's key says: `probe/unit/step/draw`, with a part before the draw for each remedy's fork."""

from collections.abc import Container

from knowdo.remedies.stack import OWN
from knowdo.runs.cast import AGENT, JUDGE

JUDGE_STEP = "judge:"


def step_of(key: str) -> str:
    return key.split("/")[2]


def unit_of(key: str) -> int:
    return int(key.split("/")[1])


def by_judge(key: str) -> bool:
    return step_of(key).startswith(JUDGE_STEP)


def remedy_of(key: str) -> str | None:
    """The remedy without which this call would not have been made."""
    forks = key.split("/")[3:-1]
    return forks[-1].removeprefix(OWN).partition(".")[0] if forks else None


def role_of(key: str, roles: Container[str]) -> str:
    """Whose model takes the call. A remedy with no model of its own uses the agent's."""
    if by_judge(key):
        return JUDGE
    remedy = remedy_of(key)
    return remedy if remedy and remedy in roles and key.split("/")[-2].startswith(OWN) else AGENT
