"""Real JSON Schemas and the official test suite, through wholeturn, plain llguidance and xgrammar."""
