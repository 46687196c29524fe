"""What can be learnt about this process: its launcher, devices, software and exit."""
