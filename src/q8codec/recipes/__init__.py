"""Which type each tensor of an output gets, with what importances, and what the file then says."""
