"""libtpu's known failures: the text that shows each, and what to do about it."""

from __future__ import annotations

import re

# libtpu also logs "Bringing ICI links down." at a normal exit, so the phrases are exact.
_PHRASES = {
    "device_busy": (
        r"Device or resource busy|Couldn't open iommu group"
        r"|TPU is already in use by|libtpu\.so already in use|libtpu multi-process lockfile"
        r"|Couldn't open device: /dev/accel"
    ),
    "ici": r"ICI link\(s\) has unexpectedly gone down|physical ICI down|ICI link failure",
    "hbm_full": (
        r"Ran out of memory in memory space hbm|CompileTimeHbmOom|Error allocating device buffer"
        r"|RuntimeBufferAllocationFailure|RuntimeProgramAllocationFailure"
    ),
    "core_halt": (
        r"A program or fatal error occurred|halted unexpectedly|RuntimeUnexpectedCoreHalt"
        r"|!!!! FATAL ERROR !!!!"
    ),
    "megascale_hang": r"Megascale detects a hang|HANG_DETECTED|Wait timeout on sflag",
    "slice_failure": (
        r"SLICE_FAILURE_[A-Z]|Session is failing|missed \d{1,9} health checks"
        r"|Failed to establish SliceBuilder grpc channel|Failed to get global TPU topology"
    ),
}

ADVICE = {
    "device_busy": "Another process holds the chips. `tpuobs check` names it.",
    "ici": "A link between chips failed. Restart, and if it recurs, have the slice replaced.",
    "hbm_full": "Use a smaller batch, more sharding or rematerialisation, and donate the state.",
    "core_halt": "A core halted. If the same host halts again, have it replaced.",
    "megascale_hang": "A slice never joined a collective. `tpuobs logs` shows who went quiet.",
    "slice_failure": "A host of the slice was missing or failed. Run `tpuobs check --slice`.",
}

_PATTERN = re.compile("|".join(f"(?P<{name}>{text})" for name, text in _PHRASES.items()))

_SYMPTOM = re.compile(r"gloo|coordination service|barrier|(reset|closed) by peer", re.IGNORECASE)


def classify(text: str) -> str | None:
    """Which known failure a log record or an exception's message shows, if any."""
    match = _PATTERN.search(text)
    return match.lastgroup if match else None


def is_symptom(text: str) -> bool:
    """Whether an error is of the kind that healthy hosts get when another has failed."""
    return _SYMPTOM.search(text) is not None
