import random

import pytest

import tpuobs
from support.journals import card, write
from support.processes import command, command_json, strict_json
from tpuobs.reading.listing import summarise

DAY = 86400.0


def grouping(cards):
    """For each run, oldest first: its attempts' writers, as positions in `cards`."""
    shuffled = random.Random(0).sample(cards, len(cards))
    return [
        [
            sorted(cards.index(trainer) for trainer in attempt.trainers)
            for attempt in run.cards_by_attempt
        ]
        for run in summarise(shuffled)[::-1]
    ]


def pair(opened, status="lost", **more):
    return [card(rank, opened, status=status, world_size=2, **more) for rank in (0, 1)]


@pytest.mark.parametrize("world_size", [None, 4])
def test_a_staggered_start_is_one_attempt(world_size):
    cards = [card(rank, 200.0 * rank, world_size=world_size) for rank in range(4)]
    assert grouping(cards) == [[[0, 1, 2, 3]]]


def test_skewed_clocks_and_swapped_ranks_do_not_confuse_attempts():
    def process(host, rank, opened):
        skew = {"a": 0, "b": -3 * 3600}[host]
        return card(rank, opened + skew, status="lost", host=host, world_size=2)

    cards = [process("a", 0, 0), process("b", 1, 0), process("a", 1, 110), process("b", 0, 110)]
    assert grouping(cards) == [[[0, 1], [2, 3]]]


def test_the_launchers_restart_count_beats_overlapping_lifetimes():
    cards = pair(0, launch="restart:0") + pair(50, launch="restart:1")
    assert grouping(cards) == [[[0, 1], [2, 3]]]


def test_one_host_restarting_is_a_new_attempt_that_the_others_run_on_into():
    cards = [card(0, 0, seen=500, status="running"), card(1, 0, status="lost"), card(1, 200)]
    (run,) = summarise(cards)
    assert (run.attempts, run.ranks, run.status) == (2, 2, "running")


def test_a_restart_on_fewer_hosts_counts_only_those():
    (run,) = summarise([*pair(0), card(0, 500, world_size=1, steps=(5, 20))])
    assert (run.attempts, run.ranks, run.status, run.last_step) == (2, 1, "finished", 20)


def test_a_vanished_machine_that_still_looks_alive_is_not_a_rival_of_its_replacement():
    cards = [card(0, 0, status="running"), card(0, 110, seen=200, status="running", host="new")]
    assert grouping(cards) == [[[0], [1]]]


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        (["finished", "running"], "running"),
        (["failed", "preempted"], "preempted"),
        (["lost", "failed"], "failed"),
        (["interrupted", "lost"], "lost"),
        (["finished", "interrupted"], "interrupted"),
    ],
)
def test_status_is_the_first_that_any_rank_has(statuses, expected):
    cards = [card(rank, status=status) for rank, status in enumerate(statuses)]
    assert summarise(cards)[0].status == expected


def test_starting_over_after_finishing_is_another_run_unless_it_resumes_or_has_an_id():
    first = pair(0, "finished")
    assert [run.id for run in summarise(first + pair(DAY))] == ["run~2", "run"]
    assert grouping(first + pair(DAY, steps=(10, 20))) == [[[0, 1], [2, 3]]]
    assert len(summarise(pair(0, "finished", id_given=True) + pair(DAY, id_given=True))) == 1


def test_a_name_means_its_newest_run_and_rm_removes_only_the_one_named(folder):
    for day in range(3):
        write(folder, card(0, day * DAY), {"loss": {0: day}})
    assert [tpuobs.load(name).id for name in ("run", "run~1", "run~2")] == ["run~3", "run", "run~2"]
    assert "run~1" in command("rm", "run", status=2).stderr
    command("rm", "run~2")
    assert [tpuobs.load(name).series("loss").values[0] for name in ("run~1", "run~2")] == [0, 2]


def test_redone_steps_show_their_latest_value_and_the_earlier_ones_are_kept(folder):
    write(folder, card(0, 0, status="lost", steps=(0, 212)), {"loss": dict.fromkeys(range(213), 1)})
    write(folder, card(0, 900, steps=(201, 205)), {"loss": dict.fromkeys(range(201, 206), 2)})
    run = tpuobs.load("run")
    assert run.series("loss").steps.tolist() == [*range(213)]
    assert run.series("loss").values[200:207].tolist() == [1, 2, 2, 2, 2, 2, 1]
    assert set(run.series("loss", attempt=1).values) == {1}
    assert len(command("dump", "run").stdout.splitlines()) == 213
    rows = [
        strict_json(row) for row in command("dump", "run", "--all-attempts").stdout.splitlines()
    ]
    assert [(r["attempt"], r["value"]) for r in rows if r["step"] == 203] == [(1, 1), (2, 2)]


def test_two_processes_that_claim_one_rank_are_both_kept_and_the_reader_says_so(folder):
    for host in "ab":
        write(folder, card(0, host=host), {"loss": {0: ord(host)}})
    assert command_json("runs")[0]["attempts"] == 1
    dumped = command("dump", "run")
    assert {strict_json(row)["host"] for row in dumped.stdout.splitlines()} == {"a", "b"}
    assert "Two processes claimed rank 0" in dumped.stderr
    with pytest.warns(UserWarning, match="claimed rank 0"):
        tpuobs.load("run").series("loss")


def test_a_series_comes_from_the_lowest_rank_that_has_it(folder):
    for rank in range(3):
        write(folder, card(rank), {"loss": {0: rank}} | ({"late": {0: rank}} if rank else {}))
    run = tpuobs.load("latest")
    assert (run.series("late").values[0], run.series("loss", rank=2).values[0]) == (1, 2)
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        run.series("los")


def test_a_launch_that_crashes_before_a_step_belongs_to_the_one_that_follows():
    done, crashed = card(0, 0), card(0, DAY, status="failed", steps=(None, None))
    assert grouping([done, crashed]) == [[[0], [1]]]
    assert grouping([done, crashed, card(0, 2 * DAY, steps=(10, 19))]) == [[[0], [1], [2]]]
    cards = [done, crashed, card(0, 2 * DAY)]
    assert grouping(cards) == [[[0]], [[1], [2]]]
    assert [attempt.number for attempt in summarise(cards)[0].cards_by_attempt] == [1, 2]
