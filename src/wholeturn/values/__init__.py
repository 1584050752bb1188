"""What a value means, as opposed to how it is spelled. Nothing here knows of tokens or turns.

numerals.py   numbers as people write them
units.py      units of measure, and currencies
moments.py    dates and times as people write them
readings.py   other spellings of a value that does not fit its schema
passages.py   where a value stands in a conversation
facts.py      which values must not be replaced, and whether two are the same fact
rules.py      what a place in a schema allows, in words
"""
