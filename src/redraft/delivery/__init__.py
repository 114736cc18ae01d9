"""Calls that go through a provider's batch, at half price."""
