"""No secret reaches a journal, whichever way it comes."""

import logging
import subprocess
import sys

import pytest

import tpuobs
from support.journals import card, write
from tpuobs.journal import cards
from tpuobs.journal.segment import Segment
from tpuobs.model import records


def stored(folder):
    """Everything in the run's files, as text."""
    segments = [Segment.decode(path.read_bytes()) for path in folder.glob("*/journal/*")]
    found = [cards.read_card(path) for path in folder.glob("*/writers/*")]
    return repr([found, *((s.notes, s.tables, s.stamp_lines()) for s in segments)])


class Unreadable:
    def __float__(self):
        raise ValueError("cannot reach https://u:FAKE1warning@h/x")


def test_every_kind_of_record_is_masked(folder, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=https://u:FAKE2flag@h/x")
    url = "https://u:FAKE3name@h/data"
    with pytest.raises(subprocess.CalledProcessError), tpuobs.run(id="r", group=url) as run:
        run.configure({"wandb": {"key": "FAKE4config"}}, loss=url)
        for step in range(3):
            with run.step(step), run.phase(url):
                run.log({url: 1.0, "x": Unreadable()})
                run.log({"size": 1.0}, labels={"api_key": "FAKE5label"})
        run.event(url, env={"AWS_SECRET_ACCESS_KEY": "FAKE6field"})
        logging.warning("headers %s", {"x-api-key": b"FAKE7log"})
        subprocess.run(["false", "--token", "FAKE8exception"], check=True)
    text = stored(folder)
    assert "FAKE" not in text
    assert all(kept in text for kept in ("cannot reach", "x-api-key", "'--token', ***"))
    name = "https://u:***@h/data"
    assert tpuobs.runs()[0].loss_name == name
    assert tpuobs.load("r").series(name).values.tolist() == [1, 1, 1]


def test_values_from_the_config_the_command_line_and_the_environment_are_masked_anywhere(
    folder, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["train.py", "--wandb-key", "FAKE1argv"])
    monkeypatch.setenv("HF_TOKEN", "FAKE2early")
    config = {"db": {"password": "FAKE3config"}, "copy": "FAKE3config", "model": "llama-v2-70b"}
    with pytest.raises(RuntimeError), tpuobs.run(id="r", config=config) as run:
        run.flush()
        monkeypatch.setenv("JUDGE_API_KEY", "FAKE4late")
        raise RuntimeError("llama-v2-70b refused FAKE1argv, FAKE2early, FAKE3config and FAKE4late")
    assert "FAKE" not in stored(folder)
    (failure,) = [e["fields"] for e in tpuobs.load("r").events if e["name"] == "exception"]
    assert failure["message"] == "llama-v2-70b refused ***, ***, *** and ***"


def test_series_that_differ_only_in_a_secret_stay_apart():
    with tpuobs.run(id="r") as run:
        for value, password in enumerate(["one", "two"]):
            run.log({"size": value}, 0, labels={"source": f"https://u:{password}@h"})
            run.log({"count": value}, 0, labels={"token": password})
    loaded = tpuobs.load("r")
    sources = ["https://u:***@h", "https://u:***@h (2)"]
    assert [loaded.series("size", labels={"source": s}).values[0] for s in sources] == [0, 1]
    assert loaded.series("count", labels={"token": "two"}).values.tolist() == [1]


def test_a_sidecars_notes_are_masked(folder):
    messages = ['reply {"access_token": "FAKE1json"}', "failed, Authorization: Bearer FAKE2header"]
    notes = [records.log_note(1.0, "info", "oauth.cc:2", message) for message in messages]
    notes.append(records.event("driver_log", 1.0, None, {"message": messages[1], "cores": {0: 1}}))
    write(folder, card(role="sidecar"), notes=notes)
    text = stored(folder)
    assert ("FAKE" in text, text.count("***")) == (False, 3)


SECRET = "q8Zr7Lm2Xw9Tb4Nc"


@pytest.mark.parametrize(
    "config",
    [
        {"api_key_prod": SECRET},
        {"access_tokens": [SECRET]},
        {"github_pat": SECRET},
        {"headers": [("x-api-key", SECRET)]},
        {"credentials": {"key": SECRET}},
    ],
)
def test_a_secret_in_the_config_does_not_come_back_in_an_event(config):
    with tpuobs.run(config=config) as run:
        run.event("note", text=f"refused {SECRET}")
    loaded = tpuobs.load(run.id)
    assert SECRET not in repr([loaded.config, loaded.events])


def test_the_names_of_secrets_and_users_are_not_masked_elsewhere(monkeypatch):
    monkeypatch.setenv("IMAGE_PULL_SECRET", "llama3-8b")
    plain = {
        "model": "llama3-8b",
        "zone": "us-central2-b",
        "out": "/home/ml-team1",
        "fim_token": "[PAD_0]",
    }
    others = {"secrets": {"region": "us-central2"}, "repo": "https://ml-team1@example.com/a.git"}
    tpuobs.run("llama3-8b", config=others | plain).finish()
    assert plain.items() <= tpuobs.load("llama3-8b").config.items()
