"""A script that the tests start as a fork behaves as it does in a process of its own."""

import os
import subprocess
import sys

import pytest

import warm

PROGRAMS = [
    "import os, sys; print(sys.argv, os.getcwd(), os.environ['WORD'], sys.stdin.read(), sys.stdout.isatty())",
    "import sys; sys.exit('a sentence')",
    "import os; os.kill(os.getpid(), 15)",
    "import atexit, threading; atexit.register(print, 'last'); threading.Timer(0.1, print, ['late']).start(); exit(3)",
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_fork_gives_what_a_new_process_gives(program, tmp_path):
    command = [sys.executable, "-c", program, "é", tmp_path]
    options = {"input": "typed", "cwd": tmp_path, "env": os.environ | {"WORD": "土星"}}
    new = subprocess.run(command, capture_output=True, text=True, **options)
    assert vars(warm.run(command, **options)) == vars(new)


@pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")
def test_a_variable_that_is_read_at_start_gets_a_new_process():
    command = [sys.executable, "-c", "import sys; print('torch' in sys.modules)"]
    assert warm.run(command).stdout == "True\n"
    assert warm.run(command, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stdout == "False\n"
