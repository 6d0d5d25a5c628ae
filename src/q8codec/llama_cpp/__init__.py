"""What llama.cpp does: the keys that it reads, what it refuses, and the types that it chooses."""
