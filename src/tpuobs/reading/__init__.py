"""Reads stored runs: their attempts, series, events and captures."""
