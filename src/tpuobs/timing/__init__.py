"""From stamps to steps and the time ledger. Nothing here reads a clock or touches a file.

A stamp passes through `unnumbered`, `steps`, `ledger` and `rates`, which `timeline` joins. The
trainer runs this live, and readers run it again on stored stamps when the rules have changed.
"""

# Raise this whenever a change here gives other rows for the same stamps.
RULES_VERSION = 1
