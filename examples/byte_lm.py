"""A small byte-level transformer, and its data: this machine's Python standard library."""

import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

VOCABULARY = 256


def load_text(most_bytes=4 << 20):
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(source.read_bytes() for source in sources)[:most_bytes]
    return np.frombuffer(text, dtype=np.uint8)


def sample_batches(text, sequences, length, seed):
    generator = np.random.default_rng(seed)
    while True:
        starts = generator.integers(0, len(text) - length - 1, sequences)
        yield text[starts[:, None] + np.arange(length + 1)].astype(np.int32)


def initial_weights(layers, width, length):
    generator = np.random.default_rng(0)  # the same on every host

    def matrix(rows, columns):
        return generator.normal(0, 0.5 * rows**-0.5, (rows, columns)).astype(np.float32)

    def block():
        attention = {"qkv": matrix(width, 3 * width), "merge": matrix(width, width)}
        return attention | {"up": matrix(width, 4 * width), "down": matrix(4 * width, width)}

    return {
        "bytes": 10 * matrix(VOCABULARY, width),
        "positions": matrix(length, width),
        "blocks": [block() for _ in range(layers)],
        "out": matrix(width, VOCABULARY),
    }


def _normalised(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def loss(weights, batch, heads):
    inputs, targets = batch[:, :-1], batch[:, 1:]
    x = jax.nn.one_hot(inputs, VOCABULARY) @ weights["bytes"] + weights["positions"]
    for block in weights["blocks"]:
        qkv = (_normalised(x) @ block["qkv"]).reshape(*inputs.shape, 3 * heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ block["merge"]
        x += jax.nn.gelu(_normalised(x) @ block["up"]) @ block["down"]
    log_odds = jax.nn.log_softmax(_normalised(x) @ weights["out"])
    return -jnp.take_along_axis(log_odds, targets[..., None], axis=-1).mean()
