"""Writes journals directly, for cases that real processes would take too long to make."""

from tpuobs.journal.writer import JournalWriter, new_writer_id
from tpuobs.model.records import Card, Column
from tpuobs.reading.listing import summarise
from tpuobs.store import open_store


def card(rank=0, opened=0.0, seen=None, status="finished", run="run", steps=(0, 9), **more):
    defaults = {"name": run, "host": f"host-{rank}", "first_step": steps[0], "last_step": steps[1]}
    times = {"started": opened, "opened": opened, "seen": opened + 100 if seen is None else seen}
    state = {"rank": rank, "status": status, "closed": status != "running"}
    return Card(new_writer_id(), run, **defaults | times | state | more)


def write(folder, card, series=None, notes=(), **options):
    """`series` maps each name to its values by step."""
    writer = JournalWriter(folder / card.run, card, **options)
    for name, values in (series or {}).items():
        for step, value in values.items():
            writer.add_row((Column(name),), step, card.opened + step, [value])
    for note in notes:
        writer.add_note(note)
    writer.flush()
    writer.close()
    return card


def stored_run(store=None):
    """The newest run, with its cards."""
    return summarise(open_store(store).cards())[0]
