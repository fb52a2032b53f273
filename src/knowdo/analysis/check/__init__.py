"""The CI gate: thresholds on a run, and no regression against a baseline."""
