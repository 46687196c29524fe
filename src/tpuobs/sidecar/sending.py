"""One shipment's turns: when to compare with the store, and when `sync` has been answered."""

from __future__ import annotations

import time

from tpuobs.journal import progress
from tpuobs.sinks.base import Transfer

# Each audit of a bucket is a billed listing, from every host.
AUDIT_SECONDS = 300.0
# An outage is when a store loses things, but a flaky link should not be audited at every try.
_AUDIT_AFTER_FAILURE = 30.0


class Sending:
    """Drives one transfer, on its route's thread.

    A store is audited before anything is sent to it, when the writer closes, when `sync` asks,
    after a failure and every few minutes. So a writer is never done, and an ask is never
    answered, on the word of the cursor alone.
    """

    def __init__(self, transfer: Transfer, is_audited: bool) -> None:
        self.shipment = transfer.shipment
        # Set when an audit casts doubt on the run's other writers: whether to compare contents.
        self.doubt: bool | None = None
        self._transfer, self._is_audited = transfer, is_audited
        self._answering = 0  # the asks that came before the batch in flight
        self._audited_at: tuple[bool, int] | None = None  # whether closed, and the asks by then
        self._audit_due = 0.0

    def advance(self, hurry: bool, by_content: bool) -> bool:
        """True if more is waiting. Raises DeliveryError."""
        state, asks = self.shipment.state, progress.asks(self.shipment.folder)
        is_asked = asks != state.answered
        if state.sending is None:
            self._answering = asks
        if self._is_audited:
            self._audit_if_due(asks, by_content or is_asked)
        more = self._transfer.advance(hurry or is_asked)
        answered = state.answered if more else self._answering
        if state.done or state.error or answered != state.answered:
            state.error, state.refused, state.answered = None, False, answered
            self.shipment.save()
        return more

    def failed(self) -> None:
        self._audit_due = min(self._audit_due, time.monotonic() + _AUDIT_AFTER_FAILURE)

    def _audit_if_due(self, asks: int, by_content: bool) -> None:
        earlier, stage = self._audited_at, (self.shipment.card.closed, asks)
        if stage == earlier and time.monotonic() < self._audit_due:
            return
        is_whole = self._transfer.audit(by_content)
        self._audited_at, self._audit_due = stage, time.monotonic() + AUDIT_SECONDS
        if not is_whole:
            self.shipment.save()
        if earlier and not self.shipment.card.closed and (asks != earlier[1] or not is_whole):
            self.doubt = by_content
