"""Turns termination signals into a request to save and exit."""

import os
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch

from trainer.console import is_first_rank

ECHO_SECONDS = 1  # a launcher passes Ctrl-C on to processes that the terminal has already told
INTERRUPT_DELAY_SECONDS = 1  # single-process `accelerate launch` sends SIGKILL 5 seconds after SIGTERM
INTERRUPT_RETRY_SECONDS = 0.02
# Caught only where they have their default action, so that `nohup` and a scheduler library's handlers keep working.
OPTIONAL_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
MODEL_PASS_CODE = (torch.nn.Module.__call__.__code__, torch.Tensor.backward.__code__)

_previous_handlers: dict[int, Any] = {}  # of the signals that are being caught
_forking_thread = threading.local()


class StepInterrupted(BaseException):
    """Abandons the step or evaluation in progress after SIGTERM."""


class Signals:
    """`hook_code` holds the code objects of the user's hooks, which SIGTERM may interrupt."""

    def __init__(self, hook_code: Collection[CodeType] = ()) -> None:
        self.received = 0  # the signal's number
        self.is_aborted = False  # by a second Ctrl-C
        self._hook_code = hook_code
        self._received_at = 0.0
        self._is_interruptible = False
        self._is_overdue = False
        self._released = threading.Event()
        self._timer: threading.Thread | None = None

    def catch(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        optional = [getattr(signal, name) for name in OPTIONAL_SIGNALS if hasattr(signal, name)]
        unhandled = [number for number in optional if signal.getsignal(number) == signal.SIG_DFL]
        for number in (signal.SIGTERM, signal.SIGINT, *unhandled):
            _previous_handlers[number] = signal.signal(number, self._handle_signal)

    def release(self) -> None:
        self._released.set()
        if self._timer:
            self._timer.join()
        if threading.current_thread() is threading.main_thread():
            _restore_handlers()

    @contextmanager
    def allow_interruption(self) -> Iterator[None]:
        """Raises `StepInterrupted` in a block that is still running `INTERRUPT_DELAY_SECONDS` after SIGTERM."""
        self._is_interruptible = True
        try:
            yield
        finally:
            self._is_interruptible = False

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received = number
            self._received_at = time.monotonic()
            if is_first_rank() and os.isatty(2):  # not through the console, which this may have interrupted
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > ECHO_SECONDS:
            self.is_aborted = True
            raise KeyboardInterrupt
        if number != signal.SIGTERM:
            return
        if self._timer is None:
            self._timer = threading.Thread(target=self._repeat_sigterm, args=[threading.get_ident()], daemon=True)
            self._timer.start()
        elif self._is_overdue and self._is_interruptible and self._can_raise_in(frame):
            self._is_interruptible = False
            raise StepInterrupted

    def _repeat_sigterm(self, thread_id: int) -> None:
        self._released.wait(INTERRUPT_DELAY_SECONDS)
        self._is_overdue = True
        while not self._released.wait(INTERRUPT_RETRY_SECONDS):
            if self._is_interruptible:
                signal.pthread_kill(thread_id, signal.SIGTERM)

    def _can_raise_in(self, frame: FrameType | None) -> bool:
        """Whether `frame` is in a forward or backward pass, or in a hook's own code.

        Those can raise at any time, so their callers restore what they changed. Elsewhere, the trainer may be halfway
        through swapping or updating weights.
        """
        is_in_trainer = False
        while frame:
            if frame.f_code in MODEL_PASS_CODE or (frame.f_code in self._hook_code and not is_in_trainer):
                return True
            is_in_trainer |= frame.f_globals.get("__name__", "").startswith("trainer.")
            frame = frame.f_back
        return False

    def leave(self) -> NoReturn:
        """With the status of a process that the signal ended, so that a script does not take the run for finished."""
        if hasattr(sys, "ps1") and self.received == signal.SIGINT:  # a notebook or a prompt lives on
            raise KeyboardInterrupt from None
        raise SystemExit(128 + (self.received or signal.SIGTERM)) from None


def _restore_handlers() -> None:
    while _previous_handlers:
        number, handler = _previous_handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _block_signals() -> None:
    """Python discards a signal that reaches a forked child before its handlers are restored, unless it is blocked."""
    _forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_previous_handlers))


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking_thread.mask)


def _reset_child_signals() -> None:
    _restore_handlers()
    _unblock_signals()


if os.name == "posix":
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_reset_child_signals)
