"""What `run.batches` returns: the user's loader, with each fetch timed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Generic, Protocol, TypeVar

from tpuobs.model.stamps import now

T = TypeVar("T")


class FetchListener(Protocol):
    def fetched(self, length: int) -> None: ...

    def loader_failed(self, error: Exception) -> None: ...


class Batches(Generic[T]):
    """Stands in for a loader: its length, items and attributes are the loader's own.

    A pass that was left unfinished is continued, as with any iterator. Once it has ended, the
    next `for` starts another.
    """

    __slots__ = ("_find_listener", "_has_ended", "_iterator", "_loader")

    def __init__(self, loader: Iterable[T], find: Callable[[], FetchListener | None]) -> None:
        self._loader, self._find_listener = loader, find
        self._iterator: Iterator[T] | None = None
        self._has_ended = False

    def __iter__(self) -> Batches[T]:
        if self._has_ended:
            self._iterator, self._has_ended = None, False
        return self

    def __next__(self) -> T:
        began, listener = now(), self._find_listener()
        try:
            if self._iterator is None:
                self._iterator = iter(self._loader)
            return next(self._iterator)
        except StopIteration:
            self._has_ended, listener = True, None
            raise
        except Exception as error:
            self._has_ended = True
            if listener:
                listener.loader_failed(error)
            raise
        finally:
            if listener:
                listener.fetched(now() - began)

    def __getattr__(self, name: str) -> Any:
        if name in Batches.__slots__:  # not yet set, as in a copy
            raise AttributeError(name)
        if hasattr(self._loader, name) or name.startswith("_"):
            return getattr(self._loader, name)
        # Such as `get_state`, which a Grain dataset's iterator has.
        if self._iterator is None:
            self._iterator = iter(self._loader)
        return getattr(self._iterator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Batches.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._loader, name, value)

    def __getitem__(self, index: Any) -> Any:
        return self._loader[index]  # type: ignore[index]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Orbax chooses how to save a Grain iterator by `isinstance`."""
        return type(self._loader) if hasattr(self._loader, "get_state") else type(self)

    def __repr__(self) -> str:
        return f"<timed batches of {self._loader!r}>"


class _SizedBatches(Batches[T]):
    __slots__ = ()

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]


def timed_batches(loader: Iterable[T], find: Callable[[], FetchListener | None]) -> Batches[T]:
    return _SizedBatches(loader, find) if isinstance(loader, Sized) else Batches(loader, find)
