"""Cgroups, file systems, line endings, launchers and tracker services."""

import errno
import os
import pty
import re
import subprocess
import sys
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from runs import changed, make_recipe, train

from trainer import UserError, host
from trainer.checkpoint.fingerprint import files_digest
from trainer.report.trackers import Trackers
from trainer.run import final, lock
from trainer.run.folder import Folder

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "limit_path"),
    [
        ("0::/slurm/job_7/step_0\n", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7/step_0\n3:cpu:/\n0::/\n", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("0::/\n", "memory.max"),
    ],
)
def test_memory_limit_of_an_ancestor_cgroup_counts(tmp_path, monkeypatch, membership, limit_path):
    (tmp_path / "cgroup").write_text(membership)
    for name, text in {"slurm/job_7/step_0/memory.max": "max", limit_path: 8 * GIB}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=GIB))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert host.spare_memory() == 3 * GIB


@pytest.mark.parametrize(
    ("hold_lock", "lease_name", "error_message"),
    [
        (lock.lock_directory, ".lease", "Another run is training"),
        (lock.lock_output, ".packtune-lease", "Another process is writing"),
    ],
)
def test_lease_blocks_a_second_process_and_expires_after_a_kill(
    tmp_path, monkeypatch, hold_lock, lease_name, error_message
):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
    with hold_lock(tmp_path):
        marker = (tmp_path / lease_name).read_bytes()
        with monkeypatch.context() as patch, pytest.raises(UserError, match=error_message):
            acquire = lock.SoftFileLease.acquire
            patch.setattr(lock.SoftFileLease, "acquire", lambda self, timeout: acquire(self, timeout=0.1))
            hold_lock(tmp_path).__enter__()
    (tmp_path / lease_name).write_bytes(marker.replace(os.uname().nodename.encode(), b"another-node"))
    with hold_lock(tmp_path) as lease:
        assert b"another-node" not in (tmp_path / lease_name).read_bytes() and not lock.is_taken_over(lease)
    assert not (tmp_path / lease_name).exists()


def test_output_lock_excludes_a_second_writer_and_leaves_no_file(tmp_path):
    with lock.lock_output(tmp_path / "out.jsonl"), pytest.raises(UserError, match="Another process is writing"):
        lock.lock_output(tmp_path / "out.jsonl").__enter__()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_sampled_digest", [False, True])
@pytest.mark.parametrize("is_edited", [False, True])
def test_same_length_edit_in_final_is_kept(tmp_path, has_sampled_digest, is_edited):
    directory = Folder(tmp_path)
    path = directory.final / "model.safetensors"

    def write_final(content):
        with directory.writing_final() as partial:
            partial.mkdir()
            (partial / path.name).write_bytes(content)

    write_final(content := bytes(2**22))
    sampled_manifest = {path.name: [files_digest([path])]}
    finished_at = path.stat().st_mtime
    if is_edited:
        path.write_bytes(content := content[:5000] + b"x" + content[5001:])
        os.utime(path, (finished_at + 1, finished_at + 1))
    if has_sampled_digest:
        directory.notes["final_files"] = final.upgrade_manifest(directory.final, sampled_manifest, finished_at)
    write_final(b"extended")
    assert [kept.read_bytes() for kept in directory.final.glob("*.yours-*")] == [content] * is_edited


@pytest.mark.usefixtures("without_plots")
def test_recipe_with_crlf_line_endings_is_the_runs_own(tmp_path):
    recipe = train(make_recipe(tmp_path, train__max_steps=1)).recipe
    path = Path(recipe.output_dir, "recipe.yaml")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    train(changed(recipe, train__max_steps=2))
    assert "max_steps: 2" in path.read_text() and not path.with_name("recipe.resolved.yaml").exists()


def test_mlflow_gets_valid_distinct_metric_names():
    tracker = Mock()
    tracker.name = "mlflow"
    sources = ["/data/a.jsonl", "../data/a.jsonl", "data/*.jsonl", "x" * 300 + "1", "x" * 300 + "2"]
    Trackers(SimpleNamespace(trackers=[tracker])).log(
        {"step": 1, "eval_loss": 9.0, **{f"eval_loss/{source}": index for index, source in enumerate(sources)}}
    )
    (logged,) = tracker.log.call_args.args
    assert list(logged.values()) == [9, 0, 1, 2, 3, 4] and "eval_loss" in logged
    assert all(re.fullmatch(r"[\w.\- ]{1,250}", name) and PurePosixPath(name).name == name for name in logged)


@pytest.mark.parametrize(("error", "status"), [(ValueError(), "FAILED"), (SystemExit(143), "KILLED")])
def test_mlflow_run_ends_with_the_failure_status(monkeypatch, error, status):
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := Mock())
    tracker = Mock()
    tracker.name = "mlflow"
    Trackers(SimpleNamespace(trackers=[tracker])).close(error)
    mlflow.end_run.assert_called_once_with(status)
    tracker.finish.assert_not_called()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("has_terminal", [False, True])
def test_console_is_interactive_behind_the_accelerate_launchers_pipe(has_terminal):
    script = Path(host.__file__).with_name("console.py")
    worker = [sys.executable, "-c", f"import runpy; print(runpy.run_path({str(script)!r})['console'].is_interactive)"]
    launcher = f"import subprocess; subprocess.run({worker!r}, stderr=subprocess.PIPE)"
    controller, terminal = pty.openpty()
    with open(controller), open(terminal):
        output = subprocess.check_output(
            [sys.executable, "-c", launcher],
            stderr=terminal if has_terminal else subprocess.DEVNULL,
            env={"ACCELERATE_DYNAMO_BACKEND": "NO", "TERM": "xterm"},
            text=True,
        )
    assert output.strip() == str(has_terminal)
