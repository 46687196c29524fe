"""Sources of readings about the host and its chips, one file a source."""
