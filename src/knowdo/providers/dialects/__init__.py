"""Reading and editing a client's requests and replies in place, for the guard."""
