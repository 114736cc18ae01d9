"""The only code that knows Redis. Every read and write is one script in lua/."""
