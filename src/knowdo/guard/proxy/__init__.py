"""The guard on a port."""
