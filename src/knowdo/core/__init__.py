"""The types that every layer shares, and the parsing of model output. Nothing here does I/O."""
