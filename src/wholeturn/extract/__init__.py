"""One schema over a whole file or folder, in a way that survives being killed.

inputs.py   a file or folder -> items, each a prompt or an error of its own; tables.py reads CSV
remote.py   a running server, in the place of a loaded model
results.py  the output file, and how far it has come; rows.py spells its rows
running.py  items -> rows
"""
