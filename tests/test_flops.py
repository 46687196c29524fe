import jax
import jax.numpy as jnp
import pytest

import tpuobs

SMALL = {
    "layers": 2,
    "d_model": 8,
    "d_ff": 32,
    "heads": 2,
    "vocab_size": 10,
    "seq_len": 4,
    "batch_size": 3,
}


def test_counts_worked_step_by_step():
    # Multiply-adds a token and layer: q, k, v and out are 4 x 64 = 256; scores and values are
    # 2 x 8 x 4 = 64, or 32 under the mask; a gated MLP is 3 x 256 = 768. The logits are 80.
    count = tpuobs.flops.transformer
    assert count(**SMALL) == 6 * 12 * (2 * (256 + 32 + 768) + 80)
    assert count(**SMALL, attention="full", gated_mlp=False) == 6 * 12 * (2 * (256 + 64 + 512) + 80)
    # One key-value head makes k and v 32 each. Three experts are in use, and the router is 8 x 8.
    sparse = {"kv_heads": 1, "experts": 8, "active_experts": 2, "shared_experts": 1}
    assert count(**SMALL, **sparse) == 6 * 12 * (2 * (192 + 32 + 3 * 768 + 64) + 80)


def test_it_agrees_with_xlas_cost_analysis_of_an_unrolled_model():
    width, hidden, heads, length, vocabulary, batch = 512, 2048, 4, 256, 1000, 2

    def loss(weights, x):
        for qkv, merge, gate, up, down in weights["layers"]:
            q, k, v = jnp.split((x @ qkv).reshape(batch, length, 3 * heads, -1), 3, axis=2)
            scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
            x += jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape) @ merge
            x += (jax.nn.relu(x @ gate) * (x @ up)) @ down
        return jnp.square(x @ weights["out"]).mean()

    def shaped(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    layer = [shaped(width, n) for n in (3 * width, width, hidden, hidden)] + [shaped(hidden, width)]
    weights = {"layers": [layer] * 3, "out": shaped(width, vocabulary)}
    lowered = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(weights, shaped(batch, length, width))
    shape = {"d_model": width, "d_ff": hidden, "heads": heads, "vocab_size": vocabulary}
    ours = tpuobs.flops.transformer(
        layers=3, seq_len=length, batch_size=batch, attention="full", **shape
    )
    assert ours == pytest.approx(lowered.cost_analysis()["flops"], rel=0.01)


@pytest.mark.parametrize("wrong", [{"layers": 0}, {"attention": "half"}, {"active_experts": 2}])
def test_a_wrong_size_is_refused_by_name(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        tpuobs.flops.transformer(**SMALL | wrong)
