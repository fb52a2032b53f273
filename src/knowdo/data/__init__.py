"""Readers for users' files: tables, item files, documents, scenarios and routines."""
