"""Statistics of spins, and tests of whether a model could have produced the data."""
