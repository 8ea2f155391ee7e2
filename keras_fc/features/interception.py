"""Temporary patches on layers: the only place where keras_fc alters a user's objects."""

import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Hook(NamedTuple):
    """Sends `owner.name(...)` to `handler(original, ...)`. No handler makes it `None`."""

    owner: object
    name: str
    handler: Callable[..., Any] | None


@dataclasses.dataclass(eq=False)
class _Patch:
    """Stands in for an attribute. Replica threads share it, each with its own handlers."""

    key: tuple[int, str]
    original: Any
    was_own_attribute: bool
    users: int = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self.original
        for handler in _handlers.get({}).get(self.key, ()):
            function = functools.partial(handler, function)
        return function(*args, **kwargs)


_lock = threading.Lock()
_patches: dict[tuple[int, str], _Patch] = {}
_handlers: contextvars.ContextVar[dict[tuple[int, str], tuple[Callable, ...]]] = (
    contextvars.ContextVar("keras_fc_handlers")
)


@contextlib.contextmanager
def intercepting(hooks: Iterable[Hook]) -> Iterator[None]:
    """Applies `hooks` in this thread until exit. Later hooks wrap earlier ones."""
    handlers = dict(_handlers.get({}))
    token = _handlers.set(handlers)
    installed = []
    try:
        for hook in hooks:
            patch = _install(hook)
            installed.append((hook.owner, patch))
            if hook.handler is not None:
                handlers[patch.key] = (*handlers.get(patch.key, ()), hook.handler)
        yield
    finally:
        _handlers.reset(token)
        for owner, patch in installed:
            _release(owner, patch)


def unpatched(owner: object, name: str) -> Any:
    """Returns an attribute as it is when no thread intercepts it."""
    with _lock:
        patch = _patches.get((id(owner), name))
        return getattr(owner, name) if patch is None else patch.original


def _install(hook: Hook) -> _Patch:
    key = (id(hook.owner), hook.name)
    # Through `vars`, since `setattr` would have Keras and the back end track the patch.
    attributes = vars(hook.owner)
    with _lock:
        if key not in _patches:
            _patches[key] = _Patch(key, getattr(hook.owner, hook.name), hook.name in attributes)
            attributes[hook.name] = None if hook.handler is None else _patches[key]
        _patches[key].users += 1
        return _patches[key]


def _release(owner: object, patch: _Patch) -> None:
    _, name = patch.key
    with _lock:
        patch.users -= 1
        if patch.users == 0:
            del _patches[patch.key]
            if patch.was_own_attribute:
                vars(owner)[name] = patch.original
            else:
                del vars(owner)[name]
