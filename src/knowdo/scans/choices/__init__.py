"""Logs of a repeated choice: lock-in, rationales, and what other policies would have earned."""
