"""The verdict on the keys: would llama.cpp make the same of them as of those of the source?"""
