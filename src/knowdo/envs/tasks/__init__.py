"""Generated tasks for the tools probe."""
