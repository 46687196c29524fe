"""Hooks into other libraries, one file each. They import a library only after the job has."""
