"""Carries out a plan: the one way in which any command writes a file."""
