"""The memory plan."""
