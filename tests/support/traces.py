"""Builds TPU traces, in the layout of a real one."""

from jax.profiler import ProfileData

_MILLISECOND = 10**9  # in picoseconds


def _plane(index, ops, steps):
    names = list(dict.fromkeys(name for name, _, _ in ops + steps))

    def events(timed):
        # The event's own duration is a tenth out, as it can be in a real trace.
        return "".join(
            f"""events {{ metadata_id: {names.index(name) + 1} offset_ps: {start * _MILLISECOND}
                duration_ps: {length * _MILLISECOND * (11 if timed is ops else 10) // 10}
                stats {{ metadata_id: 1 int64_value: {start * _MILLISECOND} }}
                stats {{ metadata_id: 2 int64_value: {length * _MILLISECOND} }} }}"""
            for name, start, length in timed
        )

    def table(kind, entries):
        return "".join(
            f'{kind}_metadata {{ key: {n} value {{ id: {n} name: "{name}" }} }}'
            for n, name in enumerate(entries, 1)
        )

    return f"""planes {{ id: {index} name: "/device:TPU:{index}"
        stats {{ metadata_id: 3 str_value: "TPU v6 Lite" }}
        lines {{ id: 1 name: "XLA Ops" {events(ops)} }}
        lines {{ id: 2 name: "Steps" {events(steps)} }}
        {table("event", names)}
        {table("stat", ["device_offset_ps", "device_duration_ps", "device_type_string"])} }}"""


def write_trace(path, compute_by_chip):
    """Two steps of 100 ms. Each has a loop round a fusion of that many ms, a copy of 10 ms, and
    an all-reduce until 90 ms.
    """
    planes = []
    for index, compute in enumerate(compute_by_chip):
        ops, steps = [], [("7", 0, 100), ("8", 100, 100)]
        for start in (0, 100):
            ops += [
                ("%while.1 = (f32[8]{0:T(8)}) while(f32[8] %x)", start, compute + 1),
                ("%fusion.2 = f32[8]{0:T(8)} fusion(f32[8] %copy.3)", start + 1, compute),
                ("%copy.3 = f32[8]{0:T(8)S(5)} copy(f32[8] %y)", start + compute + 1, 10),
                ("%psum.4 = f32[8] all-reduce(f32[8] %z)", start + compute + 11, 79 - compute),
            ]
        planes.append(_plane(index, ops, steps))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(ProfileData.text_proto_to_serialized_xspace("".join(planes)))
    return path
