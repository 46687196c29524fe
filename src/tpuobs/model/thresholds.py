"""Where a reading becomes a fault. A host's own alarms and the doctor share these."""

# The share of a step that the device spends waiting for input.
INPUT_BOUND = 0.05
# Steps at which one function is compiled again.
RECOMPILATIONS = 3
HBM_NEARLY_FULL = 0.95
# A chip is idle below the first duty cycle, while its neighbours are above the second.
IDLE_DUTY_CYCLE, BUSY_DUTY_CYCLE = 0.05, 0.3
# Scores from 1 to 5 are passing faults.
LASTING_LINK_FAULT = 6
