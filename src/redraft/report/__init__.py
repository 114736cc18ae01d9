"""Shows a batch's report as a page. Its figures come from session/report.py."""
