import math

import pytest

import tpuobs
from standins.otlp import attributes
from support.processes import SidecarProcess, command

PROTOCOLS = ["grpc", "http/protobuf"]


def record(steps=2):
    with tpuobs.run("llama", id="sent", export="otlp", close_timeout=60) as run:
        for step in range(steps):
            run.log(
                {"train/loss": math.nan if step == 1 else step, "odd (name)": 1},
                step,
                labels={"a": "b"},
            )
        run.event("note", count=3)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_values_keep_their_own_times_and_events_are_logs(otlp, protocol):
    record()
    variables = {
        "OTEL_EXPORTER_OTLP_HEADERS": "Api-Key=a%20b, x=1",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_RESOURCE_ATTRIBUTES": "team=ml",
    }
    command("sync", env=otlp.variables(protocol) | variables)
    first, second = otlp.points("train/loss")
    assert (first.as_double, attributes(first)) == (0, {"a": "b"})
    assert math.isnan(second.as_double)
    assert first.time_unix_nano / 1e9 == pytest.approx(
        tpuobs.load("sent").series("train/loss").times[0], abs=1e-5
    )
    assert attributes(otlp.points("tpuobs_run_value")[0])["name"] == "odd (name)"
    assert otlp.points("tpuobs_run_step")[-1].as_double == 1
    resource = attributes(otlp.received["metrics"][0].resource_metrics[0].resource)
    assert {"service.name": "llama", "team": "ml", "tpuobs.rank": 0}.items() <= resource.items()
    (note,) = otlp.log_records()
    assert (note.body.string_value, note.severity_number, attributes(note)["count"]) == (
        "note",
        9,
        3,
    )
    assert otlp.headers["api-key"] == "a b"


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.slow
def test_a_backlog_goes_in_messages_that_a_receiver_takes(otlp, protocol):
    record(100_000)
    command("sync", env=otlp.variables(protocol))
    assert len(otlp.points("train/loss")) == 100_000


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_refusal_loses_nothing_and_a_partial_rejection_is_counted(otlp, protocol):
    record()
    otlp.faults.always = "denied"
    assert (
        "OTEL_EXPORTER_OTLP_ENDPOINT"
        in command("sync", status=1, env=otlp.variables(protocol)).stderr
    )
    otlp.faults.always, otlp.rejects_points = None, 2
    page = SidecarProcess(env=otlp.variables(protocol)).page_where(
        lambda page: page.value("sink_rejected_total")
    )
    assert page.value("sink_rejected_total", sink="otlp") == 2
    assert len(otlp.points("train/loss")) == 2
