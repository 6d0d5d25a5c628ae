"""Bytes on disk: reading, atomic output, and finding a model in a folder or on the Hub."""
