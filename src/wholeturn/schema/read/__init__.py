"""A schema of any draft, read into shapes: sets of values of one JSON type."""
