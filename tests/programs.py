"""Other interpreters, for what ends or kills a process."""

import subprocess
import sys
import textwrap
from pathlib import Path


def python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1], **options)


def output_of(code, *arguments):
    with python(code, *arguments) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return output
