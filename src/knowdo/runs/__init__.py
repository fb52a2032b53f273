"""Planning, running, storing and resuming an audit."""
