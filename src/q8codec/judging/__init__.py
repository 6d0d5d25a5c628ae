"""Judges blocks that anyone made: `check`, the names of mistakes, and the self-test."""
