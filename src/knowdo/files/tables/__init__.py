"""One reader for CSV, TSV, xlsx, JSON and JSON Lines, however they were saved."""
