"""Intervals and the statistics of the gap."""
