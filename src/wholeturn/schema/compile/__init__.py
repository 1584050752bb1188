"""Shapes, written as a grammar that admits every spelling of a valid value."""
