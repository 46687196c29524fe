"""The public reading API: `tpuobs.load`, `tpuobs.runs` and `tpuobs.table`."""
