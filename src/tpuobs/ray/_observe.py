"""`tpuobs.ray.observe`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from tpuobs.model import parsing
from tpuobs.ray import _calls
from tpuobs.ray._call_stats import gather_into_runs
from tpuobs.ray._slices import import_ray

T = TypeVar("T")


def observe(target: T) -> T:
    """Records how the calls of an actor class or task queue and run. Goes either side of `remote`.

    The whole Ray job's figures reach rank 0's open run, such as one in the driver.
    """
    if parsing.setting("disabled", parsing.switch):
        return target
    gather_into_runs()
    given: Any = target
    if hasattr(given, "_default_options") and hasattr(given, "remote"):
        if hasattr(given, "__ray_metadata__"):
            plain = given.__ray_metadata__.modified_class.__ray_actor_class__
        else:
            plain = given._function
        options = {
            name: value for name, value in given._default_options.items() if value is not None
        }
        remote = import_ray().remote(**options) if options else import_ray().remote
        given = remote(observe(plain))
    elif inspect.isclass(given):
        for name in dir(given):
            method = inspect.getattr_static(given, name)
            if inspect.isfunction(method) and (name == "__call__" or not name.startswith("__")):
                setattr(given, name, _observed(method, f"{given.__name__}.{name}", given.__name__))
    else:
        given = _observed(given, given.__name__, None)
    observed: T = given
    return observed


def _observed(function: Callable[..., Any], method: str, actor: str | None) -> Callable[..., Any]:
    signature = inspect.signature(function)
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if is_generator or _calls.STAMP in signature.parameters:
        return function

    def timed(*args: Any, **kwargs: Any) -> Any:
        begun = _calls.begin(method, actor, args, kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            _calls.end(method, begun)

    async def timed_async(*args: Any, **kwargs: Any) -> Any:
        begun = _calls.begin(method, actor, args, kwargs)
        try:
            return await function(*args, **kwargs)
        finally:
            _calls.end(method, begun)

    wrapper: Any = timed_async if inspect.iscoroutinefunction(function) else timed
    functools.update_wrapper(wrapper, function)
    del wrapper.__wrapped__  # or Ray would look through to the function, and refuse the stamp
    stamp = inspect.Parameter(_calls.STAMP, inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), stamp], key=lambda each: each.kind)
    wrapper.__signature__ = signature.replace(parameters=parameters)
    wrapper.__ray_invocation_decorator__ = functools.partial(_calls.stamping, method)
    return wrapper  # type: ignore[no-any-return]
