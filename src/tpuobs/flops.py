"""Counts a model's floating-point operations, for `flops_per_step`."""

from __future__ import annotations

from typing import Literal

from tpuobs.model import parsing as _parsing
from tpuobs.model.errors import SettingError as _SettingError

__all__ = ["transformer"]

_ATTENTION_SHARE = {"causal": 0.5, "full": 1.0, "none": 0.0}


def transformer(
    *,
    layers: int,
    d_model: int,
    d_ff: int,
    heads: int,
    vocab_size: int,
    seq_len: int,
    batch_size: int,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    gated_mlp: bool = True,
    experts: int = 1,
    active_experts: int = 1,
    shared_experts: int = 0,
    attention: Literal["causal", "full", "none"] = "causal",
) -> float:
    """The FLOPs of one training step of a decoder: its matrix products, forward and backward.

    `batch_size` is the whole job's sequences a step, and `d_ff` is one expert's width.
    Rematerialisation is not counted, as is usual for MFU.

    `attention` names the convention for the score and value products, which otherwise makes
    MFUs incomparable: "causal" counts the half that the mask keeps (as MaxText does), "full"
    counts all of it (as the PaLM paper does), and "none" leaves it out.
    """
    sizes = {n: v for n, v in locals().items() if n not in ("gated_mlp", "attention")}
    for name, size in sizes.items():
        if size is not None:
            _parsing.parse(
                name, _parsing.index if name == "shared_experts" else _parsing.count, size
            )
    if attention not in _ATTENTION_SHARE:
        raise _SettingError(f"attention={attention!r} is not one of causal, full, none.")
    if active_experts > experts:
        raise _SettingError(f"active_experts={active_experts} is more than experts={experts}.")
    if head_dim is None and d_model % heads:
        raise _SettingError(f"heads={heads} does not divide d_model={d_model}. Give head_dim.")

    # Multiply-adds a token, in floats: NumPy integers would overflow.
    width, head_width = float(d_model), float(head_dim or d_model // heads)
    projections = 2 * width * head_width * (heads + (kv_heads or heads))
    scores = 2 * head_width * heads * seq_len * _ATTENTION_SHARE[attention]
    mlp = (3 if gated_mlp else 2) * width * d_ff * (active_experts + shared_experts)
    router = width * experts if experts > 1 else 0
    forward = layers * (projections + scores + mlp + router) + width * vocab_size
    # Two FLOPs a multiply-add; the backward pass is twice the forward one.
    return float(2 * 3 * forward * seq_len * batch_size)
