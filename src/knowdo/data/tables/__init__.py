"""Reading CSV, xlsx and JSON files as tables."""
