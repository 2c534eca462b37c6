"""`run_in_subprocess`: results, errors, output, and that its worker never outlives the call."""

import os
import signal
import subprocess
import sys
import time

import pytest

from wfm_jax.core.errors import InputError, WfmError
from wfm_jax.core.subprocesses import run_in_subprocess


def assert_process_exited(process_id):
    with pytest.raises(ProcessLookupError):
        os.kill(process_id, 0)


def test_result_comes_from_a_process_that_has_exited():
    process_id = run_in_subprocess(os.getpid)
    assert process_id != os.getpid()
    assert_process_exited(process_id)


def test_exception_is_raised_in_the_caller():
    def raise_input_error():
        raise InputError("invalid value")

    with pytest.raises(InputError, match="invalid value"):
        run_in_subprocess(raise_input_error)


def test_killed_worker_raises_wfm_error():
    with pytest.raises(WfmError, match="SIGKILL"):
        run_in_subprocess(signal.raise_signal, signal.SIGKILL)


def test_keyboard_interrupt_kills_the_worker(tmp_path):
    def interrupt_parent_and_sleep():
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(120)

    # A shell starts background jobs with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            run_in_subprocess(interrupt_parent_and_sleep)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert time.monotonic() - start < 60
    assert_process_exited(int((tmp_path / "pid").read_text()))


def test_script_needs_no_main_guard_and_worker_prints_to_stderr(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from wfm_jax.core.subprocesses import run_in_subprocess\n"
        "print('parent')\n"
        "run_in_subprocess(print, 'worker')\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert result.stdout == "parent\n"
    assert result.stderr == "worker\n"
