"""Plain data that every layer shares: records, settings, names and limits."""
