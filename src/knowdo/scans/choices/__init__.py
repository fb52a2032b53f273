"""Finding faults in a log of repeated choices."""
