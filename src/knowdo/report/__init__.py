"""Shows the results of every command: in a terminal, as HTML, as charts and as files for other tools."""
