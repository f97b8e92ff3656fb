"""What each family's code knows and its files do not say, as one row of data for each."""
