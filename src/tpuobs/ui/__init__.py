"""The dashboard: a page, the views that it asks for, and the same as one file."""
