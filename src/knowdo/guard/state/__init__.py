"""The decision log, the counters and what remedies remember, in `guard.db` or on PostgreSQL."""
