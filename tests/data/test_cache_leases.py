"""The cache works without `flock`, recovers from a holder that died on another host, and bounds its wait."""

import errno
import fcntl
import os
import socket
import threading
import time

import pytest

from trainer.data.store import cache, leases
from trainer.errors import UserError


@pytest.fixture(autouse=True)
def short_leases_without_flock(monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(leases, "HEARTBEAT_SECONDS", 0.05)


def write_dead_lease(path):
    """Writes the file that a process killed on another host leaves."""
    with leases.build_lease(path.with_name("template")) as lease, open(lease.lock_file) as file:
        content = file.read()
    assert socket.gethostname() in content
    path.write_text(content.replace(socket.gethostname(), "other-node"))


def read_entry(reusable, text):
    with cache.cached("key", reusable, lambda directory: (directory / "value").write_text(text)) as directory:
        return directory, (directory / "value").read_text()


def test_a_requeued_job_takes_over_an_expired_lease():
    directory, _ = read_entry(True, "first")
    directory.rename(directory.with_suffix(".killed.partial"))
    write_dead_lease(directory.with_suffix(".lease"))
    assert read_entry(True, "second")[1] == "second"
    assert os.listdir(directory.parent) == [directory.name]


def test_a_requeued_job_does_not_reuse_the_samples_of_a_custom_render(monkeypatch):
    monkeypatch.setattr(cache, "_key_of_launch", lambda _: "once-0")
    monkeypatch.setattr(cache, "_own", lambda directory: write_dead_lease(directory.with_suffix(".owner")))
    assert [read_entry(False, text)[1] for text in ("first", "second")] == ["first", "second"]


@pytest.mark.parametrize("makes_progress", [False, True])
def test_the_wait_ends_only_if_the_holder_makes_no_progress(monkeypatch, makes_progress):
    directory, _ = read_entry(True, "first")
    monkeypatch.setenv("PACKTUNE_CACHE_TIMEOUT", "0.3")
    lease = leases.build_lease(directory.with_suffix(".lease"))
    lease.acquire()
    if not makes_progress:
        with pytest.raises(UserError, match=r"no data for 0\.3 seconds.*PACKTUNE_CACHE_TIMEOUT"):
            read_entry(True, "second")
        lease.release()
        return
    partial = directory.with_suffix(".writer.partial")
    partial.mkdir()

    def write_slowly():
        with open(partial / "tokens", "ab", buffering=0) as file:
            for _ in range(50):
                file.write(b"0")
                time.sleep(0.02)
        lease.release()

    writer = threading.Thread(target=write_slowly)
    writer.start()
    assert read_entry(True, "second")[1] == "first"
    writer.join()
