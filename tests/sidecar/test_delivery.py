"""Nothing is lost, whatever happens to the destinations, the sidecar or the trainer."""

import random
from collections import Counter

import tpuobs
from support.processes import (
    SidecarProcess,
    command,
    detached_sidecars,
    eventually,
    script,
    start_script,
)

STORE = "gs://bucket/runs"
EVERYWHERE = {"TPUOBS_STORE": STORE, "TPUOBS_EXPORT": "cloud-logging,otlp", "TPUOBS_SIDECAR": 1}


def test_a_seeded_mix_of_faults_loses_and_repeats_nothing(gcs, cloud_logging, otlp, folder):
    chance, services = random.Random(5), (gcs, cloud_logging, otlp)
    for service in services:
        service.faults.chances = {"down": 0.15, "quota": 0.05, "slow": 0.1, "lost": 0.2}
    trainer = start_script(
        """
        run = tpuobs.run(id="chaos", config={str(n): "x" * 1000 for n in range(900)})
        for step in range(10**9):
            run.log({f"m{n}": 8 * step + n for n in range(8)}, step)
            if step % 1000 == 0:
                run.event("thousand", number=step)
            time.sleep(0.0003)
    """,
        env=EVERYWHERE,
    )

    def advances():
        before = eventually(lambda: tpuobs.runs(folder))[0].last_step
        eventually(lambda: tpuobs.runs(folder)[0].last_step > before + chance.randrange(5000, 8000))

    for stalled in services:
        stalled.faults.always = "stall"
        advances()  # the loop does not wait for a destination that never answers
        stalled.faults.always = None
        advances()
        for sidecar in eventually(lambda: detached_sidecars(folder)):
            sidecar.kill()
    advances()
    trainer.kill()
    trainer.wait()
    for sidecar in detached_sidecars(folder):
        sidecar.kill()
    command("sync")

    local, stored = tpuobs.load("chaos", folder), tpuobs.load("chaos", STORE)
    frame = local.to_pandas(all_attempts=True)
    assert stored.to_pandas(all_attempts=True).equals(frame)
    assert stored.status == "lost"
    logged = frame[frame.name.str.fullmatch(r"m\d")].value
    assert sorted(logged) == [*range(len(logged))]
    entries = cloud_logging.payloads("step")
    sent = Counter(v for entry in entries for name, v in entry["metrics"].items() if name[0] == "m")
    assert sent == Counter(logged)
    assert {point.as_double for n in range(8) for point in otlp.points(f"m{n}")} == set(logged)
    notes = [event["fields"]["number"] for event in local.events if event["name"] == "thousand"]
    assert [entry["fields"]["number"] for entry in cloud_logging.payloads("event")] == notes
    assert len({record.time_unix_nano for record in otlp.log_records()}) == len(notes)
    assert len(cloud_logging.payloads("config")) == 1
    assert {"down", "quota", "slow", "lost", "stall"} <= set.union(
        *(s.faults.seen for s in services)
    )


def test_with_every_destination_dead_the_script_exits_and_says_how_to_send(
    gcs, cloud_logging, otlp, folder
):
    for service in (gcs, cloud_logging, otlp):
        service.faults.always = "stall"
    done = script("tpuobs.run(id='unsent', close_timeout=1).log({'loss': 1})", env=EVERYWHERE)
    (line,) = [line for line in done.stderr.splitlines() if "not everything" in line]
    for expected in (STORE, "cloud-logging", "otlp", f"tpuobs sync unsent --dir {folder}"):
        assert expected in line
    assert "Nothing was sent for" in command("sync", "--timeout", "1s", status=1).stderr
    for service in (gcs, cloud_logging, otlp):
        service.faults.always = None
    assert command("sync").stderr.count("is up to date") == 3  # sent by the sidecar, and waited for
    assert (
        len(cloud_logging.payloads("step")) == len(tpuobs.load("unsent", STORE).series("loss")) == 1
    )


def test_a_dead_destination_holds_up_no_other(gcs, cloud_logging, otlp):
    gcs.faults.always, otlp.faults.always = "stall", "down"
    SidecarProcess("--store", STORE, "--export", "otlp", "--export", "cloud-logging")
    with tpuobs.run(close_timeout=1) as run:
        run.log({"loss": 1})
        assert eventually(lambda: cloud_logging.payloads("step"))[0]["metrics"] == {"loss": 1}


def test_a_healthy_close_has_delivered_everything_and_says_nothing(gcs, cloud_logging, otlp):
    done = script("tpuobs.run(id='r', close_timeout=100).log({'loss': 1})", env=EVERYWHERE)
    assert "not everything" not in done.stderr
    assert tpuobs.load("r", STORE).status == "finished"
    assert len(otlp.points("loss")) == len(cloud_logging.payloads("step")) == 1
