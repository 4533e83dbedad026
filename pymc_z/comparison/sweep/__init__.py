"""Evidence over the values of one number, and over the rows seen."""
