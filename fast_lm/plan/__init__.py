"""The memory plan and its advice."""
