"""The metric names that ML Diagnostics predefines."""

import enum

__all__ = ["MetricType"]


class MetricType(enum.StrEnum):
    """Each member's value is its name in lower case."""

    LEARNING_RATE = enum.auto()
    LOSS = enum.auto()
    GRADIENT_NORM = enum.auto()
    TOTAL_WEIGHTS = enum.auto()
    STEP = enum.auto()
    STEP_TIME = enum.auto()
    LATENCY = enum.auto()
    THROUGHPUT = enum.auto()
    TFLOPS = enum.auto()
    MFU = enum.auto()
    TPU_DUTY_CYCLE = enum.auto()
    TPU_TENSORCORE_UTILIZATION = enum.auto()
    HBM_UTILIZATION = enum.auto()
    GPU_DUTY_CYCLE = enum.auto()
    GPU_UTILIZATION = enum.auto()
    GPU_TENSORCORE_UTILIZATION = enum.auto()
    VRAM_UTILIZATION = enum.auto()
    HOST_CPU_UTILIZATION = enum.auto()
    HOST_MEMORY_UTILIZATION = enum.auto()
