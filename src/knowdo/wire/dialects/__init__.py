"""What a proxy needs of each format: to read a client's request, and to edit it and its reply in place."""
