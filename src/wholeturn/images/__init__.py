"""From what a caller gives for an image to a file that an engine may be handed.

fetching.py  URLs and local files, where the operator allows them
decoding.py  checks and normalises the bytes; it may hang or crash, and so runs in a worker
"""
