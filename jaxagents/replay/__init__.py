"""Replay: a ring of recent steps, and priorities to draw them by."""
