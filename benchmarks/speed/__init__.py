"""The embedded engine against llama.cpp and transformers. docs/measurements.md has the results."""
