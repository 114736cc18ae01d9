"""The only code that knows Redis. Every change of state is one script in lua/."""
