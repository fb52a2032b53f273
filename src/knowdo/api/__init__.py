"""The Python interface, which the command line also goes through."""
