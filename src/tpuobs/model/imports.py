"""The lock to hold while importing a client library that is loaded only when it is needed."""

import threading

# Two threads that enter Google's packages by different modules can deadlock on Python's import
# locks, and one of them then fails.
IN_TURN = threading.RLock()
