"""The settings of `knowdo influence`."""

from pydantic import Field

from knowdo.core.settings import Settings


class InfluenceSettings(Settings):
    layers: int | None = Field(None, ge=1)
    """Use the feed-forward weights of only the last so many layers. Unset, all."""
    sample: int = Field(1000, ge=1, le=100_000)
    """Documents, drawn at random, from which the curvature is estimated."""
    damping: float = Field(0.1, gt=0, le=1e6)
    """Added to each matrix's eigenvalues, as a share of their mean."""
    rank: int = Field(32, ge=1, le=100_000)
    """A query's gradient is compressed to this rank in each matrix."""
    refine: int = Field(0, ge=0, le=1000)
    """Steps from EK-FAC towards exact influence. Each takes a pass over the sample for every query."""
    chat: bool = True
    """Ask the queries through the chat template. Otherwise an answer goes on from its question's text."""
    size: int = Field(2000, ge=20, le=100_000)
    """A longer text is cut into parts of up to so many characters, each of which is a document."""
    batch_tokens: int = Field(1024, ge=1, le=1_000_000)
    """Tokens in one pass, which bounds its memory."""
    device: str = "auto"
    """auto, cpu, mps, cuda or cuda:N."""
