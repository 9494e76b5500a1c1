"""No command writes over a run's own files, or over what it reads."""

import shutil

import numpy as np
import pytest

from d3ds.errors import D3dsError
from d3ds.run.outputs import check_output
from tests.support.runs import cli, snapshot, train_on_rank, write_config, write_records


@pytest.fixture(scope="module")
def run(ranks, tmp_path_factory):
    """Finished, and then rewound."""
    folder = tmp_path_factory.mktemp("outputs")
    config = write_config(folder, train={"steps": 4}, schedule={"policy": "shuffle"})
    assert "finished" in ranks[1].first(train_on_rank, config)
    shutil.copytree(folder / "run", folder / "finished")
    cli("rewind", folder / "run", "--step", 2)
    return folder / "run"


def test_every_file_that_a_run_writes_is_guarded(run):
    for path in [*run.rglob("*"), *run.with_name("finished").rglob("*"), run / "summary.json"]:
        with pytest.raises(D3dsError, match="the run's own files"):
            check_output(path)


def test_no_command_takes_such_a_file_as_its_output(run, tmp_path):
    config, text = run.parent / "config.yaml", run.parent / "data" / "digits.train.jsonl"
    (tmp_path / "file").symlink_to(run / "metrics.jsonl")
    (tmp_path / "folder").symlink_to(run / "checkpoints")
    before = snapshot(run)
    outputs = (run / "metrics.jsonl", tmp_path / "file", tmp_path / "folder/../run.json")
    for command in [
        ("report", run, "--output"),
        ("score", config, "--method=length", "--output"),
        ("select", config, "--method=length", "--top=3", "--output"),
        ("mix", "steered", run, "--output"),
        ("mix", "doremi", config, "--output"),
        ("mix", "regmix", config, "--output"),
        ("order", "--method=shuffle", text),
        ("export", run, "--index"),
        ("bench", "store", "--quick", "--json"),
    ]:
        for output in outputs:
            with pytest.raises(D3dsError, match="the run's own files"):
                cli(*command, output)
    with pytest.raises(D3dsError, match="the run's own files"):
        cli("prepare", text, "--tokenizer=bytes", "--output", run / "sketches.zarr/log/samples")
    assert snapshot(run) == before


def test_other_names_in_a_runs_folder_are_free(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for name in ("report.html", "mine.html", "mine.html"):
        cli("report", copy, "--output", copy / name)
        assert "<h1>copy</h1>" in (copy / name).read_text()


def test_the_report_on_steps_set_aside_leaves_the_saved_one(run, tmp_path):
    inside = shutil.copytree(run, tmp_path / "run") / "rewound" / "1"
    for aside in (inside, shutil.copytree(inside, tmp_path / "copy")):
        before, page = snapshot(aside), aside / "set-aside.html"
        for path in (aside, aside / "sketches.zarr"):
            assert cli("report", path).strip() == str(page)
        assert "were set aside" in page.read_text()
        assert 'id="problems"' not in page.read_text()
        page.unlink()
        assert snapshot(aside) == before
    with pytest.raises(D3dsError, match="belongs to the run's own files"):
        cli("report", inside, "--output", inside / "report.html")


def test_scores_of_rewound_weights_do_not_become_the_runs(run):
    before, text = snapshot(run), run.parent / "data" / "digits.valid.jsonl"
    assert "perplexity" in cli("eval", run / "rewound" / "1", f"--task=perplexity={text}")
    assert snapshot(run) == before


def test_no_command_writes_over_its_input(tmp_path):
    text = write_records(tmp_path / "set" / "a.jsonl", [{"text": "some words " * 9}] * 9)
    config = write_config(tmp_path, data={"train": f"{tmp_path}/set/*.jsonl"})
    scores, tokens = tmp_path / "scores.npy", tmp_path / "tokens"
    np.save(scores, np.arange(3.0))
    (tmp_path / "link").symlink_to(text)
    cli("prepare", text, "--tokenizer=bytes", "--output", tokens)
    before, score = snapshot(tmp_path), ("score", config, "--method=length", "--output")
    for command in [
        ("order", "--method=shuffle", text, text),
        ("order", "--method=shuffle", tmp_path / "link", text),
        ("prepare", tokens, text, "--tokenizer=bytes", "--output", tokens),
        (*score, config),
        (*score, text),
        (*score, f"{tokens}.idx", f"--set=data.valid={tokens}"),
        ("select", config, "--scores", scores, "--top=1", "--output", scores),
        ("mix", "regmix", config, "--output", text),
        ("bench", "step", "--config", config, "--json", text),
    ]:
        with pytest.raises(D3dsError, match="is an input of this command"):
            cli(*command)
    assert snapshot(tmp_path) == before
    for _ in range(2):  # its own earlier output may go
        cli(*score, tmp_path / "set" / "lengths.npz")
