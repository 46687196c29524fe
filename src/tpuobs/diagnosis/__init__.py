"""Says where the time of a run went, and what is wrong with it."""
