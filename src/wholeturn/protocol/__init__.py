"""Reads OpenAI's chat request into a `Request`, with no HTTP: the server, library and commands all take it.

The other wire formats, in `api`, are built from the same parts.
"""
