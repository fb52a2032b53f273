"""An audit's results as terminal text and as HTML."""
