"""Probes are the experiments of an audit. Each makes cases, grades the replies and reports a verdict.

`base.py` says what a probe is, and `registry.py` lists them. `questions.py`, `verdicts.py`, `game.py` and
`gap_grid.py` hold what several probes share.
"""
