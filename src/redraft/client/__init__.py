"""What producers and people use. `AsyncClient` is the implementation; `Client` waits on it."""
