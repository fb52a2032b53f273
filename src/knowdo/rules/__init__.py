"""An agent's own policy, as rules that scans, audits and the guard all check in the same way."""
