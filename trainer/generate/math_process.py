"""Runs math-verify in a child process, which executes this file as a script.

A completion such as `9^{9^{9^9}}` never finishes evaluating. The library's timeout replaces the process's SIGALRM
timer and works only in the main thread on POSIX, whereas a child process can be ended from any thread.
"""

import atexit
import faulthandler
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from functools import cache, lru_cache

TIMEOUT_SECONDS = 10.0
TIMEOUT_STATUS = 1  # faulthandler's exit status
COMPARED_DECIMALS = 12

_lock = threading.Lock()


@lru_cache(maxsize=4096)
def verify_latex(expected: str, actual: str | None = None) -> bool:
    """Returns whether both expressions are equal, or whether `expected` alone parses. A timeout gives False."""
    with _lock:
        process = _start_process()
        assert process.stdin and process.stdout
        response = ""
        try:
            print(json.dumps([expected, actual, TIMEOUT_SECONDS]), file=process.stdin, flush=True)
            response = process.stdout.readline()
        finally:
            if not response:  # also after an interrupt, so that no later request reads this response
                _start_process.cache_clear()
                if sys.exception():
                    process.kill()
                process.communicate()
    if not response and process.returncode != TIMEOUT_STATUS:
        raise RuntimeError(f"math-verify exited with status {process.returncode} on {actual or expected!r}.")
    return bool(response) and json.loads(response)


@cache
def _start_process() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", __file__]  # -P keeps this directory off the import path
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout
    if not process.stdout.readline():
        raise RuntimeError(f"math-verify did not start (status {process.wait()}). Run: pip install math-verify")
    atexit.register(_stop_process, process)
    return process


def _stop_process(process: subprocess.Popen[str]) -> None:
    with process:
        process.kill()


def _serve_requests() -> None:
    """Answers one JSON line for each line of standard input, until the parent closes it."""
    # A terminal or a scheduler signals every process of a job, and the parent still finishes its step.
    for number in signal.Signals:
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
            signal.signal(number, signal.SIG_IGN)
    logging.disable()
    from math_verify import LatexExtractionConfig, parse, verify

    def parse_latex(latex: str) -> list[object]:
        configs = [LatexExtractionConfig(boxed_match_priority=0)]
        return parse(f"\\boxed{{{latex}}}", configs, "no_fallback", "first_match", parsing_timeout=None)

    parse_latex("\\frac{x}{2}")  # loads the grammar before any timeout runs
    print("ready", flush=True)
    with open(os.devnull, "w") as traceback_file:
        for line in sys.stdin:
            expected, actual, timeout_seconds = json.loads(line)
            # Its watchdog thread needs no GIL, so it also ends a computation inside C code.
            faulthandler.dump_traceback_later(timeout_seconds, file=traceback_file, exit=True)
            result = parse_latex(expected)
            if actual is not None:
                result = verify(result, parse_latex(actual), COMPARED_DECIMALS, timeout_seconds=None)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(bool(result)), flush=True)


if __name__ == "__main__":
    _serve_requests()
