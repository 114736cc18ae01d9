"""What workers do for schedules: start each tick that comes due, and carry it out."""
