"""From a Hugging Face model to a GGUF file that llama.cpp runs."""
