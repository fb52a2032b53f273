"""Planning, running, storing and resuming an audit.

`options` reads what the user asked for, `plan` resolves it, `runner` runs it into the `store`, and `results`
computes the findings from what is stored. A sample is one episode or one item of a probe.
"""
