"""Tries any OpenAI-compatible server for hangs, cut JSON, ignored keywords and unenforced tools.

It uses HTTP alone and shares no code with our server, which it judges like any other.
"""
