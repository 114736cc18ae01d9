"""Learning which model to try when."""
