"""`q8 conform`: holds another program's codec against llama.cpp, through stdin and stdout."""
