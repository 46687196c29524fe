"""Asks a running job for XProf traces, and parses, summarises and shows them."""
