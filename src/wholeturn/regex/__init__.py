"""Regular expressions: one parser, a writer for llguidance's dialect, and an automaton to search."""
