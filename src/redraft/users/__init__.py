"""The people and programs that may use the HTTP API and the console, each with a role."""
