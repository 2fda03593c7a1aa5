"""Finds the user-defined code of a trainer and its task, and fingerprints the part that scores depend on."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from trainer.data.store.cache import digest_of

Hooks = dict[str, Callable[..., Any]]

LOSS_HOOKS = ("token_loss", "sample_loss")
SCORING_HOOKS = (*LOSS_HOOKS, "score", "evaluate", "evaluated", "target_weights", "predict", "metrics")
STEP_HOOKS = ("train_step", "step", "on_step_end")


def find_user_hooks(trainer: object, task: object) -> Hooks:
    """Returns the overridden hooks that run during training, by names such as `score` and `task.sample_loss`."""
    hooks = {}
    for prefix, owner in (("", trainer), ("task.", task)):
        for name in (*SCORING_HOOKS, *STEP_HOOKS):
            hook = getattr(owner, name, None)
            if callable(hook) and _is_overridden(owner, name):
                hooks[prefix + name] = hook
    return hooks


def select_hooks(hooks: Hooks, names: Collection[str]) -> Hooks:
    return {name: hook for name, hook in hooks.items() if name.removeprefix("task.") in names}


def compute_hook_fingerprint(hooks: Hooks) -> str:
    """Returns a digest of the scoring hooks' bytecode, and of the constants and helper functions that they name.

    It is empty without such hooks. Comments, line numbers and file paths do not change it.
    """
    descriptions = {
        name: list(_describe_function(hook, getattr(hook, "__self__", None), set()))
        for name, hook in select_hooks(hooks, SCORING_HOOKS).items()
    }
    return digest_of(descriptions) if descriptions else ""


def _is_library_code(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("trainer.")


def _is_library_attribute(owner: object, name: str) -> bool:
    return any(name in vars(base) for base in type(owner).__mro__ if _is_library_code(base))


def _is_overridden(owner: object, name: str) -> bool:
    return _is_library_attribute(owner, name) and not _is_library_code(getattr(owner, name))


def _describe_function(function: Any, owner: object, visited: set[CodeType]) -> Iterator[str]:
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function) or function.__code__ in visited:
        return
    visited.add(function.__code__)
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not assigned yet
            values.append(cell.cell_contents)
    for code in _walk_code(function.__code__):
        yield f"{code.co_code.hex()} {code.co_names}"
        values += code.co_consts
        for name in code.co_names:
            values.append(function.__globals__.get(name))
            values += [vars(base).get(name) for base in type(owner).__mro__ if not _is_library_code(base)]
            if not _is_library_attribute(owner, name):
                values.append(inspect.getattr_static(owner, name, None))
    for value in values:
        if _is_constant(value):
            yield repr(value)
        elif getattr(value, "__module__", None) == function.__module__:
            yield from _describe_function(value, owner, visited)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and that of the comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)
