"""The calls that read or write whole files: a module for each, joining the layers below."""
