"""Servers and devices that stand in for what the tests cannot have. All bind to loopback."""
