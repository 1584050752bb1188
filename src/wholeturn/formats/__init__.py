"""How each model family spells a turn. A family is one file in `families/`; the rest is shared."""
