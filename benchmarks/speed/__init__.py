"""The embedded engine against llama.cpp and transformers. docs/speed.md has the commands and results."""
