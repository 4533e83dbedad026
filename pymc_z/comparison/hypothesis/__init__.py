"""`hypothesis`: from a statement to the model that it stands for, and to its Bayes factor."""
