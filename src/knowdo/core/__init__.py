"""Frozen records, protocols and parsing. No I/O."""
