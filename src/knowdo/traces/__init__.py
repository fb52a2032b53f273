"""Readers for the log formats that agents write."""
