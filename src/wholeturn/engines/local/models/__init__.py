"""Three networks, from fastest to most general. `load.py` picks the first that fits the model.

native.py   Llama-shaped models on a CPU: the whole step in one call to `kernels.c`
paged.py    any model whose only state is keys and values: transformers' layers, our attention
stock.py    anything else: transformers' own cache, one for each sequence
vision.py   turns a picture into rows, which take the place of embeddings in any of the three
"""
