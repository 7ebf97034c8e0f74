"""The rleval command."""

import io
import os

import pytest

from rleval_nb.cli import main
from tests.study.sweeps import diverged_sweep, run_with
from tests.synthetic import SAMPLE, run_of


def test_show_prints_a_row_for_each_run(tmp_path, capsys):
    run_of([], name="empty\x1b[2J", folder=tmp_path)
    assert main(["show", str(SAMPLE), str(tmp_path)]) == 0
    _, sample, empty = (line.split()[1:] for line in capsys.readouterr().out.splitlines())
    assert sample == ["sample", "4", "30", "6.00", "1.03", "to", "11.0", "9.00", "20", "12.0", "1"]
    assert empty == [r"empty\x1b[2J", "0", *"------", "0"]


def test_report_writes_one_file_for_several_runs(tmp_path):
    run_of([[1, 2]], name="other", folder=tmp_path / "other")
    assert main(["report", str(SAMPLE), str(tmp_path / "other"), "-o", str(tmp_path / "out.html")]) == 0
    assert "No task has runs of all groups" in (tmp_path / "out.html").read_text("utf-8")


@pytest.mark.filterwarnings("default")
def test_a_folder_of_runs_is_shown_and_reported_as_a_study(tmp_path, capsys):
    folder = str(diverged_sweep(tmp_path / "runs"))
    run_with([1], "odd\x1b[2J", tmp_path / "other" / "0", tags={"lr": 0.5})
    for arguments, text in (
        ([folder], "high against low: no verdict"),
        ([folder, "--short", "last"], "high against low: better. The difference is +40.0"),
        ([folder, "--step", "2e3"], "The difference is +70.0"),
        ([folder, "--step", "final", "--table", "csv"], "low,Synthetic,mean,52.0,"),
        ([str(tmp_path), "--by", "lr"], "Untagged: runs/high/0"),
        ([str(tmp_path / "other")], r"odd\x1b[2J"),
    ):
        assert main(["show", *arguments]) == 0 and text in (out := capsys.readouterr().out) and "\x1b" not in out
    assert main(["report", folder, "--short", "drop", "-o", str(tmp_path / "out.html")]) == 0
    assert "rleval: warning: 5 runs of 'high' are short" in capsys.readouterr().err
    assert "5 short runs left out" in (tmp_path / "out.html").read_text("utf-8")
    assert main(["show", folder, "--by", "lr"]) == 1 and "No run has the tag 'lr'" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["show", folder, "--step", "soon"])


def test_errors_say_what_is_wrong_without_a_traceback(tmp_path, capsys):
    (tmp_path / "run.sqlite").write_text("not a database, and long enough to be looked at" * 9)
    for arguments, message in (
        (["show", str(tmp_path / "nothing")], "There is no run in"),
        (["show", str(tmp_path)], "is foreign"),
        (["report", str(SAMPLE), "-o", str(tmp_path)], "is a folder"),
    ):
        assert main(arguments) == 1 and message in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["show"])


def test_demo_opens_a_copy_and_keeps_the_users_edits(tmp_path, monkeypatch):
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execv", lambda _, command: started.append(command) or 0)
    copy = tmp_path / "mine" / "quickstart.ipynb"
    main(["demo", "--out", str(copy.parent)])
    assert "ClipPPOLoss" in copy.read_text() and started[0][1:4] == ["-m", "jupyterlab", "quickstart.ipynb"]
    copy.write_text("edited")
    main(["demo", "--out", str(copy.parent)])
    assert copy.read_text() == "edited"


def test_a_name_that_the_outputs_encoding_lacks_is_escaped(tmp_path, monkeypatch):
    run_of([[1, 2]], name="\u03bb=0.9", folder=tmp_path)
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["show", str(tmp_path)]) == 0 and rb"\u03bb=0.9" in output.buffer.getvalue()
