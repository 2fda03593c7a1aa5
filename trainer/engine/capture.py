"""Captures CUDA graphs in segments, with eager calls between them."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from trainer import private

LIBRARY_PACKAGES = ("transformers", "peft")


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class ModelSnapshot:
    """The Python state that a graph bakes in, and that user code can change between steps."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        configs = {id(config): config for module in self._modules if (config := vars(module).get("config"))}
        tables = [vars(owner) for owner in (*self._modules, *configs.values()) if hasattr(owner, "__dict__")]
        tables += [value for table in tables for value in table.values() if type(value) is dict]  # PEFT's `scaling`
        self._numbers = [(table, key) for table in tables for key in table if type(table[key]) in (bool, int, float)]
        self._state = self._get_state()

    def has_custom_hooks(self) -> bool:
        """Returns whether user code is registered on a module. A replay would not run it."""
        hooks = (hook for module in self._modules for hook in private.get_hooks(module))
        return any(getattr(hook, "__module__", "").partition(".")[0] not in LIBRARY_PACKAGES for hook in hooks)

    def is_stale(self) -> bool:
        """Returns whether a module's flags, numbers or hooks, or a parameter's address or `requires_grad`, differ."""
        return self._get_state() != self._state

    def _get_state(self) -> list[object]:
        parameters = (parameter for module in self._modules for parameter in private.get_own_parameters(module))
        state: list[object] = [(parameter.data_ptr(), parameter.requires_grad) for parameter in parameters]
        state += [table.get(key) for table, key in self._numbers]
        return state + list(map(private.get_hooks, self._modules))


class Recording:
    """Graph segments and eager calls, in replay order."""

    def __init__(self, pool: object) -> None:
        self._pool = pool
        self._actions: list[Callable[[], None]] = []

    def replay(self) -> None:
        for action in self._actions:
            action()

    def insert_eager_call(self, function: Callable[[], None]) -> None:
        """Ends the current segment and begins another. `function` runs between them on each replay, and not now."""
        self.end_segment()
        self._actions.append(function)
        self.begin_segment()

    def begin_segment(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")  # type: ignore[arg-type]

    def end_segment(self) -> None:
        self._graph.capture_end()
        self._actions.append(self._graph.replay)


class GraphPool:
    """A memory pool and a capture stream, for recordings that never hold live tensors at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._handle = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Run the code once in here before capturing it, so that libraries load, compile and tune their kernels.

        Autograd runs in this thread, since a segment must end in the thread that began it.
        """
        main_stream = torch.cuda.current_stream()
        self._stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            main_stream.wait_stream(self._stream)

    @contextmanager
    def capture(self) -> Iterator[Recording]:
        """Raises a RuntimeError if the code synchronizes with the device. After an error, discard the whole pool."""
        recording = Recording(self._handle)
        # Torch warns of empty segments, and that its debug mode is a prototype.
        with self.use_capture_stream(), _isolate_capture(), warnings.catch_warnings(action="ignore"):
            debug_mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")  # raises before the call that would invalidate the capture
            try:
                recording.begin_segment()
                yield recording
                recording.end_segment()
            except BaseException:
                self._abort(recording)
                raise
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)

    def _abort(self, recording: Recording) -> None:
        try:
            recording.end_segment()
        except RuntimeError:  # the capture was invalidated
            private.leave_graph_pool(self._device, self._handle)
            with suppress(RuntimeError):  # only a successful capture takes the random generator out of capture mode
                reset = Recording(torch.cuda.graph_pool_handle())
                reset.begin_segment()
                reset.end_segment()


@contextmanager
def _isolate_capture() -> Iterator[None]:
    """Keeps a capture independent of other graphs' lifetimes.

    Destroying a graph frees the cuBLAS workspace of its stream, even if other graphs use it. So each capture allocates
    a workspace in its own pool. The garbage collector is paused, since destroying a graph would invalidate a capture.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    private.clear_cublas_workspaces()
    try:
        yield
    finally:
        private.clear_cublas_workspaces()
        if was_collecting:
            gc.enable()
