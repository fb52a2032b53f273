"""A GGUF file, run on llama.cpp's server."""
