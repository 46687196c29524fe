"""Runs a function on whole TPU slices with Ray, and shows where Ray actors wait."""

from tpuobs.ray._launch import launch
from tpuobs.ray._observe import observe

__all__ = ["launch", "observe"]
