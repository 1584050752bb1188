"""GGUF files, in which llama.cpp keeps a model's weights, tokenizer and chat template.

locating.py    from a name to a file on this machine
unpacking.py   from that file to a folder in Hugging Face's layout, which the usual loader reads
"""

from wholeturn.model.gguf.locating import gguf_file, is_gguf
from wholeturn.model.gguf.unpacking import gguf_folder

__all__ = ["gguf_file", "gguf_folder", "is_gguf"]
