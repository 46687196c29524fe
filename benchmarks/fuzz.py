"""Seeded mutation fuzzing of the journal reader and the libtpu parsers, under caps.

Frames are mutated inside their checksums too, or nearly every input would stop at the CRC.
"""

import contextlib
import json
import random
import resource
import shutil
import sys
import time
import traceback
import zlib

from common import SCRATCH, report

from support.processes import ROOT
from tpuobs.collectors.device_chip_map import DeviceChipMap
from tpuobs.collectors.log_records import LogParser
from tpuobs.collectors.sdk_rows import Converter
from tpuobs.diagnosis import doctor
from tpuobs.journal import frames
from tpuobs.model import failures, redact
from tpuobs.model.errors import TpuobsError
from tpuobs.reading import overview
from tpuobs.reading.history import open_history
from tpuobs.sinks.prometheus import render

SECONDS, SLOWEST = float(sys.argv[1]) if sys.argv[1:] else 60, 2.0
STORED = ROOT / "tests/data/format-1"
ROWS = json.loads((ROOT / "tests/data/libtpu-rows.json").read_text())["versions"]["0.0.55"]
LOG = b"W1225 02:33:25.462499 7 a.cc:1] ICI link failure at x://u:p@h?key=1\n=== Trace ===\n"
ODD = [b"null", b"[]", b'"x"', b"-1", b"1e999", b"{}", b"9" * 400, b"\xff", b"\n", b"nan", b"\0"]

chance = random.Random(0)
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))


def mutated(data):
    for _ in range(chance.randint(1, 3)):
        at, length = chance.randrange(len(data) + 1), chance.choice([0, 1, 1, 4, 18])
        piece = data[at : at + 9]
        filler = chance.choice([chance.randbytes(length), chance.choice(ODD), b"", piece * 3000])
        data = data[:at] + filler + data[at + length :]
    return data


def with_a_wrong_type(payload):
    stored = holder = json.loads(payload)
    if (
        isinstance(inner := stored.get("fields") or stored.get("values"), dict)
        and chance.random() < 0.3
    ):
        holder = inner
    holder[chance.choice([*holder])] = chance.choice([None, "x", -1, [], {}, 1e300])
    return json.dumps(stored).encode()


def mutated_file(data):
    if chance.random() < 0.3:
        return mutated(data)
    found = frames.scan(data).frames
    kind, payload = found[at := chance.randrange(len(found))]
    if payload.startswith(b"{") and chance.random() < 0.7:
        payload = with_a_wrong_type(payload)
    elif payload.startswith(b"x\x01"):
        payload = zlib.compress(mutated(zlib.decompress(payload)))
    else:
        payload = mutated(payload)
    found[at] = (kind, payload)
    return b"".join(frames.encode(*frame) for frame in found)


def journal():
    file = chance.choice(files)
    original = file.read_bytes()
    file.write_bytes(mutated_file(original))
    try:
        with contextlib.suppress(TpuobsError):
            history = open_history("kept", SCRATCH / "store")
            overview.overview(history)
            doctor.diagnose(history)
    finally:
        file.write_bytes(original)


def sdk_rows():
    name = chance.choice([*ROWS])
    rows = [mutated(row.encode()).decode(errors="replace") for row in ROWS[name]]
    render(Converter(DeviceChipMap([])).convert(ROWS | {chance.choice([name, "new"]): rows}))


def driver_log():
    parser = LogParser(mutated(b"a.log.INFO.20261225-000000.1").decode(errors="replace"), 0)
    for record in parser.feed(mutated(LOG * 3)) + parser.finish():
        failures.classify(redact.mask_text(record.message))


files = sorted(shutil.copytree(STORED, SCRATCH / "store").glob("kept/*/*"))
for target in (journal, sdk_rows, driver_log):
    count, slowest, errors, deadline = 0, 0.0, {}, time.monotonic() + SECONDS
    while (began := time.monotonic()) < deadline:
        try:
            target()
        except Exception as error:
            errors[str(traceback.extract_tb(error.__traceback__)[-1])] = repr(error)[:100]
        count, slowest = count + 1, max(slowest, time.monotonic() - began)
    for place, error in errors.items():
        print(place, error)
    measured = f"{count:,} inputs, {len(errors)} kinds of error, the slowest {slowest:.2f} s"
    report(target.__name__, measured, f"no error, {SLOWEST:g} s", not errors and slowest < SLOWEST)
