"""What surrounds the network of an embedder or a reranker.

`modules` reads Sentence Transformers' files, by the rules in `settings`. `ranking` finds a
reranker's answers and its prompt, which `messages` gets from the chat template. `head` joins these
for the conversion, and `usage` tells the caller what llama.cpp leaves to them.
"""
