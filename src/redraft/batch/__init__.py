"""Reading files into rows, schedules, and reports."""
