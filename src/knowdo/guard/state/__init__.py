"""`guard.db`, which holds the decision log, the counters and what remedies remember."""
