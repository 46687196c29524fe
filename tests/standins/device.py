"""A jitted step that takes a chosen time and almost no CPU, and is dispatched asynchronously."""

import ctypes
import os
import subprocess
import tempfile
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp

# An XLA handler that sleeps. A Python callback would make dispatch synchronous.
_HANDLER = r"""
#include <chrono>
#include <thread>
#include "xla/ffi/api/c_api.h"

extern "C" {
double ends[4096];  // the device's own record of when each sleep ended
int count = 0;
}

extern "C" XLA_FFI_Error* Sleep(XLA_FFI_CallFrame* frame) {
  auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    auto* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata->api_version.major_version = XLA_FFI_API_MAJOR;
    metadata->api_version.minor_version = XLA_FFI_API_MINOR;
    metadata->traits = 0;
    return nullptr;
  }
  float seconds = *static_cast<float*>(static_cast<XLA_FFI_Buffer*>(frame->args.args[0])->data);
  std::this_thread::sleep_for(std::chrono::duration<float>(seconds));
  *static_cast<float*>(static_cast<XLA_FFI_Buffer*>(frame->rets.rets[0])->data) = 0;
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  ends[count++ % 4096] = std::chrono::duration<double>(now).count();
  return nullptr;
}
"""


def _register():
    version = zlib.crc32((jax.__version__ + _HANDLER).encode())
    library = Path(tempfile.gettempdir(), f"tpuobs-sleep-{os.getuid()}-{version}.so")
    if not library.exists():
        part = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-I", jax.ffi.include_dir(), "-o", part]
        subprocess.run(command, input=_HANDLER, text=True, check=True)
        part.replace(library)
    loaded = ctypes.CDLL(str(library))
    jax.ffi.register_ffi_target("sleep", jax.ffi.pycapsule(loaded.Sleep), platform="cpu")
    return loaded


_library = _register()


def take_ends():
    """When each sleep since the last call ended, on the monotonic clock."""
    count = ctypes.c_int.in_dll(_library, "count")
    ends, count.value = (ctypes.c_double * 4096).in_dll(_library, "ends")[: count.value], 0
    return ends


def sleep(seconds):
    """Inside `jit`: sleeps, and returns 0."""
    return jax.ffi.ffi_call("sleep", jax.ShapeDtypeStruct((), jnp.float32))(seconds)


def initial_state():
    return jnp.ones((16, 16))  # XLA runs much smaller programs inline


@jax.jit
def step(state, seconds, value=0.0):
    """Returns the next state, and `value` as a pending array. The state keeps steps in order."""
    state = jnp.tanh(state @ state) + sleep(seconds + 0 * state[0, 0])
    return state, value + 0 * state.mean()


def warmed_up():
    return jax.block_until_ready(step(initial_state(), 0.0, 0.0))[0]
