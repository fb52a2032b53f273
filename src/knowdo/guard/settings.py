"""The settings of a guard: the `[guard]` table, or `--set`."""

import re
from typing import Literal

from pydantic import Field, SecretStr, field_validator

from knowdo.core.settings import Settings

_PRICE = r" *\$?(?:[0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+) *"


class GuardSettings(Settings):
    """The settings of a guard."""

    shadow: bool = False
    """Change nothing, and record what would have been done."""
    holdout: float = Field(0.0, ge=0, le=1)
    """The share of traffic that is left unguarded, for comparison."""
    fail: Literal["open", "closed"] = "open"
    """Whether to serve or refuse a request that cannot be guarded, or if a remedy or the decision log fails.
    """
    keep_text: bool = False
    """Store the request, the reply and the tools on offer, and show the request on the status page."""
    keep_days: float = Field(30.0, gt=0, le=1e6)
    """Days for which a decision is kept, and can take feedback."""
    keep_rows: int = Field(1_000_000, ge=1, le=10**15)
    """The most decisions that are kept, besides corrected ones."""
    patience: float = Field(3600.0, ge=0)
    """Seconds for which an option counts as tried while its first reward is awaited."""
    keep_rewards: int = Field(1000, ge=10, le=10**15)
    """The rewards of one context weigh at most as much as this many. Beyond that, old ones fade."""
    database: SecretStr | None = None
    """A PostgreSQL URL, to keep the state there and not in guard.db. Unset, KNOWDO_DATABASE_URL."""
    database_timeout: float = Field(5.0, ge=0.1, le=3600)
    """Seconds for which PostgreSQL may be silent before it counts as down."""
    max_body: int = Field(32_000_000, ge=1)
    """The most bytes that a request may have."""
    max_in_flight: int = Field(512, ge=1)
    """Requests that one worker takes at once; more get 429."""
    max_bytes_in_flight: int | None = Field(None, ge=1)
    """Bytes of requests that one worker holds at once. Unset, twice max_body and at least 64 MB."""
    upstream_timeout: float = Field(600.0, gt=0, le=1e6)
    """Seconds for which the upstream may be silent."""
    client_timeout: float = Field(60.0, gt=0, le=1e6)
    """Seconds that a client may take to send its body, and may keep the guard waiting to send the reply."""
    remedy_timeout: float = Field(60.0, gt=0, le=1e6)
    """Seconds for a remedy's own call."""
    drain: int = Field(30, ge=0, le=86_400)
    """Whole seconds that running requests get after SIGTERM."""
    lame_duck: int | None = Field(None, ge=0, le=86_400)
    """Whole seconds before that, in which the proxy is unready and still serves. Unset, 5 with PostgreSQL."""
    price: str | None = None
    """The price of a million input and output tokens, as IN,OUT, for the status page."""
    seed: int | None = None
    """Repeats the guard's draws, for requests that come one at a time."""

    @field_validator("price")
    @classmethod
    def _two_numbers(cls, price: str | None) -> str | None:
        if price is not None and not re.fullmatch(f"{_PRICE},{_PRICE}", price):
            raise ValueError("write it as IN,OUT, such as 0.15,0.6")
        return price
