"""The benchmark's command line. Its figures are no matter for tests."""

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks.timing import Figure


def test_a_row_or_a_part_runs_by_its_name(monkeypatch, capsys):
    monkeypatch.setattr(command, "ROWS", {name: lambda name=name: [Figure(name, 1.0)] for name in command.ROWS})
    monkeypatch.setattr(command, "_quieten", lambda: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    command.main(["CatFrames", "overhead"])
    names = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[2:]]
    assert names == ["catframes", "training", "calls", "scaling", "workers"]


def test_an_unknown_name_is_answered_with_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        command.main(["catframe"])
    message = capsys.readouterr().err
    assert "no row 'catframe'" in message and "catframes" in message
