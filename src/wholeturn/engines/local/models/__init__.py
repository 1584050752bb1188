"""Three networks, from fastest to most general, and how a model gets onto one.

native.py      Llama-shaped models on a CPU: the whole step in one call to `kernels.c`
paged.py       any model whose only state is keys and values: transformers' layers, our attention
transformers_network.py  anything else: transformers' own cache, one for each sequence
matrices.py    packed and rounded weights, for all three; `linears.py` puts them in a torch model
load.py        reads a Llama-shaped model without torch; `pretrained.py` loads any other
weight_cache.py  keeps what `load.py` packed for the next start
vision.py      turns an image into rows, which take the place of embeddings in any of the three
"""
