"""One audit for each value of a setting."""
