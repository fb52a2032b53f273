"""What can be audited: local models, HTTP endpoints, Python functions and baselines."""
