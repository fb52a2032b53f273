"""Tasks of several tool calls, which share sub-routines."""
