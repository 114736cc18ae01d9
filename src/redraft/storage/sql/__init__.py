"""The database: its tables, its connections, and the queries on sessions."""
