"""Two real JAX processes, joined by jax.distributed."""

import tpuobs
from support.journals import stored_run
from support.processes import eventually, finish, free_port, start_script, wait_for_line

JOIN = """
    import jax, numpy as np
    from jax.sharding import NamedSharding, PartitionSpec
    rank = int(sys.argv[2])
    {before}
    jax.distributed.initialize(f"127.0.0.1:{{sys.argv[1]}}", 2, rank)
    mesh = jax.sharding.Mesh(jax.devices(), "hosts")
    shared = NamedSharding(mesh, PartitionSpec())
    split = NamedSharding(mesh, PartitionSpec("hosts"))
"""


def start_pair(body, *arguments, before="", env=lambda rank: {}):
    port, code = free_port(), JOIN.format(before=before) + body
    return [start_script(code, port, rank, *arguments, env=env(rank)) for rank in (0, 1)]


def test_replicated_values_are_read_locally_and_a_shard_is_never_passed_off_as_the_whole():
    body = """
    vector = jax.make_array_from_process_local_data(split, np.array([1.0, 2.0]) + 2 * rank)
    total = jax.jit(lambda x: x.sum(), out_shardings=shared)(vector)
    run.event("computed")
    for step in range(1 + 5 * rank):  # at different rates, so that a collective would hang
        run.log({"total": total, "vector": vector}, step)
    run.finish()
"""
    early = 'run = tpuobs.run("pair", id="pair")'
    for process in start_pair(body, before=early, env=lambda rank: {"TPU_WORKER_ID": 1 - rank}):
        assert "'vector' was not logged: it is sharded across hosts" in finish(process).stderr
    run = tpuobs.load("pair")
    assert run.series("total", rank=1).values.tolist() == [10] * 6
    assert "vector" not in set(run.to_pandas().name)
    trainers = stored_run().cards_by_attempt[0].trainers
    assert [(card.rank, card.worker) for card in trainers] == [(0, "1"), (1, "0")]
    for rank in (0, 1):
        names = [event["name"] for event in run.events if event["rank"] == rank]
        assert "compile" not in names[names.index("computed") :]


def test_sigterm_still_gives_orbaxs_preemption_checkpoint_and_the_restart_is_attempt_2(tmp_path):
    body = """
    import orbax.checkpoint as ocp
    with tpuobs.run("preemptible") as run:
        options = ocp.CheckpointManagerOptions(save_interval_steps=10**6, save_on_steps=[0])
        manager = ocp.CheckpointManager(sys.argv[3], options=options)
        state = {"count": jax.jit(lambda: jax.numpy.zeros(()), out_shardings=shared)()}
        first = manager.latest_step()
        if first:
            state = manager.restore(first, args=ocp.args.StandardRestore(state))
        advance = jax.jit(lambda state: {"count": state["count"] + 1})
        for step in range(first + 1, first + 4) if first else range(10**6):
            with run.step(step):
                state = advance(state)
                run.log({"count": state["count"]})
            manager.save(step, args=ocp.args.StandardSave(state))
            if manager.reached_preemption(step):
                break
            if step == 5:
                print("ready")
            time.sleep(0.05)
        manager.wait_until_finished()
"""
    checkpoints = tmp_path / "checkpoints"
    pair = start_pair(body, checkpoints)
    for process in pair:
        wait_for_line(process)
    for process in pair:
        process.terminate()
    for process in pair:
        finish(process)
    saved = max(int(path.name) for path in checkpoints.iterdir() if path.name.isdigit())
    assert saved > 5
    assert eventually(lambda: tpuobs.load("preemptible").status == "preempted")

    for process in start_pair(body, checkpoints):
        finish(process)
    (summary,) = tpuobs.runs()
    assert (summary.attempts, summary.ranks, summary.status) == (2, 2, "finished")
    run = tpuobs.load("preemptible")
    assert run.series("count").values.tolist() == [*range(1, saved + 5)]
    seen = {(event["attempt"], event["rank"], event["name"]) for event in run.events}
    assert {(1, 0, "preemption"), (1, 1, "preemption")} <= seen
    assert {(1, 0, "checkpoint"), (2, 0, "restore")} <= seen  # Orbax times its primary host
    for phase in ("checkpoint", "restore"):
        assert run.series("perf/phase_seconds", labels={"phase": phase}).values.sum() > 0


def test_looking_for_a_preemption_notice_is_safe_while_jax_connects_and_shuts_down():
    eager = """import threading
    run = tpuobs.run(id="eager")
    def keep_looking():
        while session := run._session:
            session._check_preemption()
            time.sleep(0.001)
    threading.Thread(target=keep_looking).start()
    time.sleep(2 * (1 - rank))"""
    body = "    time.sleep(0.2); jax.distributed.shutdown(); time.sleep(0.5); run.finish()"
    for process in start_pair(body, before=eager):
        finish(process)
    assert tpuobs.load("eager").status == "finished"
