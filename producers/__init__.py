"""What feeds the fleet. None of it imports job code."""
