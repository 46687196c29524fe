"""The sidecar: schedules collectors, feeds sinks and relays capture requests."""
