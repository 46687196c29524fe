"""A drop-in for google-cloud-mldiagnostics: change the import, and nothing else."""

from tpuobs.mldiagnostics import metric_types, metrics
from tpuobs.mldiagnostics._profiling import xprof
from tpuobs.mldiagnostics._runs import machinelearning_run

__all__ = ["machinelearning_run", "metric_types", "metrics", "xprof"]
