"""Everything about a model but its weights: vocabulary, chat template, format and defaults."""
