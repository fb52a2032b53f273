"""Finding faults in logs that already exist."""
