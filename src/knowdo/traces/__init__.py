"""Readers for the logs that agents write.

`reader.read_logs` is the entry point. It finds the files (`files`), streams their records (`json_stream`) and
hands each to a format (`records`, `formats`), counting what becomes of it (`accounting`). A whole transcript
becomes an `Episode` at once (`messages`, `turns`). Calls that are written as text are read on the way
(`markup`, `actions`). Spans and requests wait on disk (`spans`, `gateways`, `spill`) until they can be joined
(`linking`, `stitching`), and so do the events of a session (`agents`, `events`, `threads`). An episode makes
its `Conversation`s on demand (`conversations`), and `export` writes one out.
"""
