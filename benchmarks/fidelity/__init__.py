"""Whether the server changes what a model meant. Each module is a benchmark of its own."""
