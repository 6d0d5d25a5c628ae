"""`diff`: what differs between two models, with no verdict."""
