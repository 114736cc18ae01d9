"""Loading a batch's rows, feeding them to the workers, and counting them."""
