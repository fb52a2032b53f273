"""`knowdo check`: tests a run against limits on its metrics, and for regressions from a baseline."""
