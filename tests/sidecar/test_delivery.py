"""Nothing is lost, whatever happens to the destinations, the sidecar or the trainer."""

import random
from collections import Counter

import tpuobs
from support.journals import card, write
from support.processes import (
    SidecarProcess,
    command,
    detached_sidecars,
    eventually,
    free_port,
    script,
    start_script,
)
from tpuobs.model.errors import DeliveryError
from tpuobs.model.sidecar_options import Options
from tpuobs.sidecar import back_off
from tpuobs.sidecar.delivery import Delivery
from tpuobs.sinks import mirror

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


def test_sync_waits_for_a_live_runs_own_sidecar_to_send_what_was_written(tmp_path):
    store = tmp_path / "store"
    with tpuobs.run(id="live", store=store, sidecar=True) as run:
        run.log({"loss": 0}, 0)
        eventually(lambda: tpuobs.runs(store)[0].last_step == 0)
        for step in (10**6, 10**6 + 1):
            run.log({"loss": 1}, step)
            run.flush()
            assert "is up to date" in command("sync").stderr
            assert tpuobs.load("live", store).series("loss").steps[-1] == step


def test_sync_takes_over_from_a_failing_sidecar_and_reports_its_own_error(otlp, folder):
    wrong = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
    variables = {"TPUOBS_SIDECAR": 1, "OTEL_EXPORTER_OTLP_ENDPOINT": wrong[0]}
    script("tpuobs.run(export='otlp', close_timeout=100).log({'loss': 1})", env=variables)
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": wrong[1]}
    assert wrong[1] in command("sync", "--timeout", "4s", status=1, env=variables).stderr
    assert detached_sidecars(folder)
    command("sync")
    assert len(otlp.points("loss")) == 1


def test_one_runs_error_backs_off_no_other(folder, tmp_path, monkeypatch):
    def advance(self, hurry):
        turns[self.shipment.card.run] += 1
        if self.shipment.card.run == "bad":
            raise DeliveryError("Refused.", retryable=False)
        return False

    turns = Counter()
    monkeypatch.setattr(mirror._Copy, "advance", advance)
    monkeypatch.setattr(back_off, "_AFTER_A_LASTING_ERROR", 1e6)
    runs = {run: [write(folder, card(run=run))] for run in ("bad", "good")}
    delivery = Delivery(Options(folder, store=str(tmp_path / "store")))
    delivery.update(runs)
    eventually(lambda: turns["good"] >= 3)
    delivery.update({})
    assert turns["bad"] == 1


def test_sync_sends_again_what_was_removed_from_a_store(folder, tmp_path):
    store = tmp_path / "store"
    write(folder, card(store=str(store), export=["tensorboard"]), {"loss": {0: 1}})
    (folder / "run/plugins/profile/start").mkdir(parents=True)
    (folder / "run/plugins/profile/start/host-0.xplane.pb").write_bytes(b"trace")
    command("sync")
    files = sorted(store.rglob("*"))
    command("rm", "run", "--store", store)
    command("sync")
    assert sorted(store.rglob("*")) == files


def test_sync_says_what_was_freed_before_a_destination_was_named(folder, tmp_path):
    write(folder, card(), {"loss": {0: 1}})
    command("sync", "--store", tmp_path / "first")
    (segment,) = folder.glob("run/journal/*.seg")
    segment.unlink()
    assert "is up to date" in command("sync", "--store", tmp_path / "first").stderr
    said = command("sync", "--store", tmp_path / "second", "--export", "stdout").stderr
    assert said.count("lacks 1 segment of run") == 2


def test_a_runs_own_sidecar_leaves_stdout_to_sync(folder):
    code = "tpuobs.run(id='r', export='stdout', close_timeout=1000).log({'loss': 1})"
    said = script(code, env={"TPUOBS_SIDECAR": 1}).stderr
    assert (said.count("stdout export"), said.count("not everything")) == (1, 0)
    eventually(lambda: not detached_sidecars(folder))
    assert '"loss": 1' in command("sync").stdout


def test_destinations_that_start_together_import_their_clients_in_turn(gcs, cloud_logging, otlp):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from tpuobs.model.destinations import Destination
        from tpuobs.sinks.factory import make_sink
        from tpuobs.model.sidecar_options import Options

        CLIENTS = ("tpuobs.store.gcs", "tpuobs.sinks.cloud_logging", "tpuobs.sinks.otlp")

        class Witness:
            def find_spec(self, name, path, target=None):
                if name.startswith(("google", "opentelemetry")):
                    loaded = filter(None, map(sys.modules.get, CLIENTS))
                    print(sum(module.__spec__._initializing for module in loaded))

        sys.meta_path.insert(0, Witness())
        wanted = [("store", "gs://bucket"), ("cloud-logging", "p"), ("otlp", None)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda pair: make_sink(Destination(*pair), Options(None)), wanted))
    """
    assert max(script(source).stdout.replace("\n", "")) == "1"
