"""What each command does, one module to a command. The Python API and the command line both call these."""
