"""The GGUF container, as spec/gguf.md describes it."""
