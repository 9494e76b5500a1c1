"""Names, paths and records cannot steer a terminal or a spreadsheet."""

import csv
import json
import logging
import unicodedata
import warnings

import click
import pytest
from click.testing import CliRunner

from d3ds.cli import d3ds, main
from d3ds.console import log, show_logs, table
from d3ds.errors import D3dsError
from d3ds.safe_text import printable
from tests.support.long_run import write_long_run
from tests.support.runs import cli, train_on_rank, write_config, write_records, write_text

HOSTILE = "a\x1b]0;title\x07\r\x9b2J\u202eb"
SHOWN = r"a\u001b]0;title\u0007\u000d\u009b2J\u202eb"


def test_only_control_characters_are_changed_and_json_keeps_its_meaning():
    everything = "".join(map(chr, range(0x3000)))
    assert {c for c in printable(everything) if unicodedata.category(c) == "Cc"} == {"\t", "\n"}
    assert json.loads(printable(json.dumps(everything, ensure_ascii=False))) == everything
    assert printable("naïve 日本語 نص 👩‍🔬") == "naïve 日本語 نص 👩‍🔬"
    assert table(["source"], [[HOSTILE + "\nrow"]]).splitlines()[1:] == [SHOWN + r"\nrow"]


def test_check_shows_names_paths_and_records_harmlessly(tmp_path):
    path = write_records(tmp_path / "text.jsonl", [{"text": HOSTILE}] * 20)
    data = {"train": [{"path": path, "name": HOSTILE}], "seq_len": 32}
    config = write_config(tmp_path, data=data, output=str(tmp_path / HOSTILE))
    shown = CliRunner().invoke(d3ds, ["check", str(config)], color=True).stdout
    assert shown.count(SHOWN[1:]) >= 4  # the output, the table, the example's title and its text
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("kind", [D3dsError, RuntimeError, click.UsageError])
def test_no_kind_of_error_carries_them(monkeypatch, capsys, kind):
    def fail():
        raise kind(HOSTILE)

    monkeypatch.setitem(d3ds.commands, "fail", click.Command("fail", callback=fail))
    monkeypatch.setattr("sys.argv", ["d3ds", "fail"])
    monkeypatch.setattr("gc.set_threshold", lambda count: None)
    for name in ("handlers", "level", "propagate"):  # restored after the test
        monkeypatch.setattr(log, name, getattr(log, name))
    with pytest.raises(SystemExit):
        main()
    said = capsys.readouterr().err
    assert SHOWN in said
    assert said.replace("\n", "").isprintable()


def test_as_a_library_d3ds_raises_and_logs_none(monkeypatch):
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(handler.format(record))
    monkeypatch.setattr(log, "handlers", [handler])
    log.error("%s", HOSTILE)
    assert said == [SHOWN] == [str(D3dsError(HOSTILE))]


def test_a_program_shows_none_in_the_logs_or_warnings_of_other_libraries(monkeypatch, caplog):
    for name in ("handlers", "level", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))
    show_logs()
    logging.getLogger("other").error("%s at http://me:SECRET@host/a?SECRET", HOSTILE)
    assert caplog.messages == [f"{SHOWN} at http://host/a"]
    assert SHOWN in warnings.formatwarning(HOSTILE, UserWarning, "other.py", 1)


def test_the_report_holds_none_in_any_name(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.long_run._SOURCES", [f"{HOSTILE}{n}" for n in range(8)])
    (run := tmp_path / HOSTILE).mkdir()
    write_long_run(run, windows=2)
    cli("report", run)
    page = (run / "report.html").read_bytes().decode()
    assert f"<h1>{SHOWN}</h1>" in page
    assert f"{SHOWN}3" in page
    assert not set(page) & set("\x1b\x07\r\x9b\u202e")


def test_a_csv_log_holds_no_formula_and_stays_in_its_folder(ranks, tmp_path):
    names = ["=cmd", "+1", "-1", "@x", " =a", "\t=b", "c/=d", "e;=f", "../../../up", "n\0l"]
    names += ["long" * 99, "long" * 100, "pile-cc"]
    valid = [
        {"path": write_text(tmp_path / f"{number}.jsonl", "abc", 1), "name": name}
        for number, name in enumerate(names)
    ]
    (tmp_path / "ds.json").write_text('{"csv_monitor": {"enabled": true}}')
    sections = {"data": {"valid": valid}, "train": {"steps": 1}, "schedule": {"policy": "shuffle"}}
    config = write_config(tmp_path, deepspeed=str(tmp_path / "ds.json"), **sections)
    assert "finished" in ranks[2].first(train_on_rank, config)
    folder = tmp_path / "run" / "logs" / "csv_monitor"
    assert {path.parent for path in tmp_path.rglob("*.csv")} == {folder}
    files = list(folder.glob("Valid_loss_*"))
    assert len(files) == len(names)
    assert folder / "Valid_loss_pile-cc.csv" in files
    for path in files:
        for separator in ",;\t":
            header = next(csv.reader(path.read_text().splitlines(), delimiter=separator))
            assert not any(cell.strip().startswith(tuple("=+-@")) for cell in header)
