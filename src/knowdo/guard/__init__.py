"""The guard, which runs remedies between an agent and its model in production.

A request enters through `server` or `embedded`, and `handler` sees it through: `request` parses it,
`pipeline` runs the remedies, `calls` sends what they ask for to `upstream` or `local`, and `recorder` logs
the result.
"""
