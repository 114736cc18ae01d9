"""What operators are shown: reports, progress, the overview and troubles."""
