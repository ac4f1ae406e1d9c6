"""Schedules for the noise multiplier and the clipping bound."""

__all__: list[str] = []
