"""The verdict on each tensor: does it hold what its source holds?"""
