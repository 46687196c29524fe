"""Sends what a journal folder has not yet sent, once."""

from __future__ import annotations

import time

from tpuobs.journal import progress
from tpuobs.model import spelling
from tpuobs.sidecar.delivery import Delivery, Route
from tpuobs.sidecar.options import Options
from tpuobs.sidecar.watcher import Watcher


def _states(route: Route, options: Options) -> list[progress.Progress]:
    """From the disk, since another sidecar may be the one that is sending."""
    key = route.destination.key
    return [progress.load(options.dir / card.run, key, card.writer) for card in route.unsent]


def send_everything(options: Options, patience: float) -> dict[str, str | None]:
    """For each destination, None if it is up to date, or else why it is not."""
    watcher, delivery = Watcher(options.dir), Delivery(options)
    began = time.monotonic()
    outcomes: dict[Route, str | None] = {}
    moved: dict[Route, tuple[object, float]] = {}
    while True:
        delivery.update(watcher.refresh(options.run))
        delivery.hurry()
        waiting = [route for route in delivery.routes.values() if route not in outcomes]
        if not waiting:
            break
        for route in waiting:
            states = _states(route, options)
            position = (route.steps_taken, [(state.cursor, state.done) for state in states])
            if route not in moved or moved[route][0] != position:
                moved[route] = (position, time.monotonic())
            # A live run is never done; it is enough that all it had written has gone.
            live_or_done = all(
                s.done or not c.closed for c, s in zip(route.unsent, states, strict=False)
            )
            error = next((state.error for state in states if state.error), None)
            if live_or_done and route.caught_up_at > began and not error:
                outcomes[route] = None
            elif route.error and not route.error.passing:
                outcomes[route] = str(route.error)
            elif time.monotonic() - moved[route][1] > patience:
                silence = f"Nothing was sent for {spelling.duration(patience)}. Try again."
                outcomes[route] = error or str(route.error or silence)
        time.sleep(0.1)
    errors: dict[str, str | None] = {}
    for route, why in sorted(outcomes.items(), key=lambda item: str(item[0].destination)):
        errors[str(route.destination)] = errors.get(str(route.destination)) or why
    return errors
