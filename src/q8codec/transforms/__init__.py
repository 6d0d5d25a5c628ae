"""What is done to a source, or to one of its tensors, while it is read. Nothing is stored."""
