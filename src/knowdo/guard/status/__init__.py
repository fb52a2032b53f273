"""The figures on a running guard's status page."""
