"""Whether formats are learned rightly, on templates and turns that others wrote."""
