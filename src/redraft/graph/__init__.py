"""One pass over one session: nodes.py is the graph, and the rest is the work of its nodes."""
