"""What is wrong with a model in itself, which needs no source to see."""
