"""The `knowdo` command line: flags and printing. The work is done in `knowdo.api`.

Each command imports what it needs when it runs, so that `--help` stays quick.
"""
