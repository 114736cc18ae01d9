"""The HTTP API, the console and the metrics. All three are faces on `AsyncClient`."""
