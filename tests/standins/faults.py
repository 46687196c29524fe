"""The ways in which a stand-in service can be told to misbehave."""

import random
import threading
import time


class Faults:
    """Set `always` to one fault, or `chances` to pick one at random for each request.

    The faults are: down, quota, denied, slow, stall, and lost (applied, but the reply is not).
    """

    def __init__(self, seed=0):
        self.always = None
        self.chances = {}
        self.seen = set()
        self.closing = threading.Event()
        self._random = random.Random(seed)

    def next(self):
        fault, draw = self.always, self._random.random()
        for candidate, chance in self.chances.items():
            draw -= chance
            if fault is None and draw < 0:
                fault = candidate
        self.seen.add(fault)
        if fault == "slow":
            time.sleep(0.3)
        while fault == self.always == "stall" and not self.closing.wait(0.05):
            pass
        return fault
