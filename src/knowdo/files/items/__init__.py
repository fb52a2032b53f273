"""A user's questions for the tools and premise probes, and the published sets of them."""
