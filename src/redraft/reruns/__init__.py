"""What a second submit does to the rows that are there already."""
