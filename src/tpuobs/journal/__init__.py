"""The files that hold a run. Standard library only; docs/journal.md is the specification."""
