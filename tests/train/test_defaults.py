"""What a config gets for the keys that it leaves out: as a new run, and as a stored one."""

import json

import pytest
import transformers
import yaml

from d3ds.config.loading import dump_config, load_config
from d3ds.errors import D3dsError
from d3ds.job.defaults import with_defaults
from d3ds.job.job import Job
from d3ds.job.naming import run_mark
from d3ds.job.unused import unused_keys
from d3ds.job.warnings import warnings_of
from d3ds.model.checkpoint import SourceCheckpoint
from d3ds.run import manifest
from d3ds.run.timeline import append_event
from tests.support.runs import GPT2, cli, metrics_of, train_on_rank, write_records, write_text

TRAINED = {"name": "some/model"}
SORTED = {"method": "sort", "score": "length"}


def write(folder, **sections):
    config = {"model": GPT2, "data": {"train": "a.jsonl"}, "output": str(folder / "run")}
    config["train"] = {"steps": 10, "batch_size": 8} | sections.pop("train", {})
    (folder / "my.yaml").write_text(yaml.safe_dump(config | sections))
    return folder / "my.yaml"


def filled(folder, *overrides, **sections):
    return with_defaults(load_config(write(folder, **sections), overrides))


def record(config):
    """Make `config.output` look like a run of this config that has a checkpoint."""
    (config.output / "checkpoints" / "step-00000002").mkdir(parents=True)
    append_event(config.output, "stage", name=config.phases[0].name)
    (config.output / "config.yaml").write_text(dump_config(config))


def with_json(folder, settings):
    (folder / "ds.json").write_text(json.dumps(settings))
    return str(folder / "ds.json")


@pytest.mark.parametrize(
    ("sections", "lr", "muon_lr"),
    [
        ({}, 3e-4, 0.02),
        ({"model": GPT2 | {"lora": {}}}, 3e-4, 0.02),
        ({"model": TRAINED}, 2e-5, 0.02),
        ({"model": GPT2 | {"checkpoint": "other"}}, 2e-5, 0.02),
        ({"model": TRAINED | {"lora": {}}}, 2e-4, 0.02),
        ({"model": TRAINED, "train": {"lr": 3e-4}}, 3e-4, 0.02),
        ({"model": TRAINED, "train": {"optimizer": "muon"}}, 2e-5, 2e-4),
    ],
)
def test_trained_weights_get_a_lower_rate(tmp_path, sections, lr, muon_lr):
    config = filled(tmp_path, **sections)
    assert (config.train.lr, config.train.muon_lr) == (lr, muon_lr)
    assert unused_keys(config) == []


@pytest.mark.parametrize(("in_json", "lr"), [(1e-3, 1e-3), ("auto", 7e-5)])
def test_a_rate_in_deepspeeds_json_goes_before_the_record(tmp_path, in_json, lr):
    data = {"train": write_text(tmp_path / "a.jsonl", "abc", 99), "seq_len": 16}
    record(filled(tmp_path, data=data, train={"lr": 7e-5}))
    deepspeed = with_json(tmp_path, {"optimizer": {"type": "AdamW", "params": {"lr": in_json}}})
    assert (
        Job(load_config(write(tmp_path, data=data, deepspeed=deepspeed)), 1).config.train.lr == lr
    )


@pytest.mark.parametrize(
    ("sections", "policy"),
    [
        ({}, "balance"),
        ({"order": SORTED}, "shuffle"),
        ({"data": {"train": "a.jsonl", "unmixed_batches": True}}, "shuffle"),
        ({"mix": {"at": {5: {"a": 1}}}}, "shuffle"),
        ({"stages": [{"name": "a"}, {"name": "b", "blend_steps": 5}]}, "shuffle"),
        ({"stages": [{"name": "a", "order": SORTED}, {"name": "b", "replay": 0.1}]}, "balance"),
        ({"order": SORTED, "schedule": {"policy": "balance"}}, "balance"),
        ({"order": SORTED, "schedule": {"solver": "row_sum"}}, "d3"),
    ],
)
def test_an_order_is_not_undone_by_the_default_policy(tmp_path, sections, policy):
    config = filled(tmp_path, **sections)
    assert config.phases[-1].schedule.policy == policy
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "saved.yaml").phases[-1].schedule.policy == policy


@pytest.fixture
def stored(tmp_path):
    """A run with none of today's defaults, whose config now names none of its settings."""
    train = {"lr": 3e-4, "checkpoint_every": 500, "keep_checkpoints": 2}
    train |= {"skip_outliers": 6, "micro_batch_size": 8}
    schedule = {"policy": "d3", "window": 7, "estimator": "adam", "shadow": True}
    data = {"train": "a.jsonl", "seq_len": 99, "exclude": "bad.jsonl"}
    record(filled(tmp_path, model=TRAINED, data=data, train=train, schedule=schedule))
    return lambda *overrides: filled(tmp_path, *overrides, model=TRAINED)


def test_a_run_keeps_what_it_recorded_and_a_removed_option_is_off(stored):
    config = stored()
    train, schedule = config.train, config.schedule
    assert (train.lr, train.checkpoint_every, train.keep_checkpoints) == (3e-4, 500, 2)
    assert (schedule.policy, schedule.window, schedule.estimator) == ("d3", 7, "adam")
    assert config.data.seq_len == 99
    assert not (train.skip_outliers or train.micro_batch_size or config.data.exclude)
    assert not schedule.shadow


def test_a_written_key_goes_before_the_record(stored):
    config = stored("train.lr=1e-6", "train.keep_checkpoints=null", "schedule.policy=balance")
    assert (config.train.lr, config.train.keep_checkpoints) == (1e-6, None)
    assert (config.schedule.policy, config.schedule.window) == ("balance", 7)
    assert unused_keys(config) == []
    assert stored("schedule.window=60").schedule.window == 60
    assert stored("schedule.estimator=secant").schedule.estimator == "secant"


def test_a_run_without_weights_binds_nothing(stored, tmp_path):
    (tmp_path / "run" / "checkpoints" / "step-00000002").rmdir()
    assert stored().train.lr == 2e-5


def test_a_trial_takes_its_hosts_rate_and_length_but_not_its_window(stored, tmp_path):
    config = stored(f"output={tmp_path}/run/compare/a/seed-0", "schedule.policy=balance")
    assert (config.train.lr, config.data.seq_len, config.schedule.window) == (3e-4, 99, 480)


def test_a_replay_is_cut_as_the_run_that_it_follows(stored, tmp_path):
    replay = f"schedule={{policy: replay, replay_from: {tmp_path}/run/sketches.zarr}}"
    config = stored(f"output={tmp_path}/other", replay)
    assert (config.train.lr, config.data.seq_len) == (2e-5, 99)


@pytest.mark.parametrize(
    ("before", "now", "policy"),
    [
        ({"policy": "shuffle"}, {}, "shuffle"),
        ({"policy": ["balance", "d3"]}, {"solver": "row_sum"}, ["balance", "d3"]),
        ({"policy": "balance"}, {"solver": "row_sum"}, "d3"),
        ({"policy": "replay", "replay_from": "other"}, {}, "balance"),
        ({"policy": "mine.py:Calm", "shift": 1}, {}, "balance"),
    ],
)
def test_the_recorded_policy_holds_where_it_fits_the_config(tmp_path, before, now, policy):
    record(filled(tmp_path, schedule=before))
    assert filled(tmp_path, schedule=now).schedule.policy == policy


def test_each_stage_has_its_own_record(tmp_path):
    stages = [
        {"name": name, "data": {"seq_len": size}, "train": {"lr": 1 / size}}
        for name, size in [("a", 10), ("b", 20), ("c", 40)]
    ]
    record(filled(tmp_path, stages=stages, train={"keep_checkpoints": 3}))
    other = {"train": "other.jsonl"}
    stages = [{"name": "a", "data": other}, {"name": "c", "data": other, "order": SORTED}]
    stages += [{"name": "b"}, {"name": "new"}]
    found = [
        (p.data.seq_len, p.train.lr, p.train.keep_checkpoints, p.schedule.policy)
        for p in filled(tmp_path, stages=stages).phases
    ]
    assert found == [
        (10, 0.1, 3, "balance"),
        (128, 0.025, 3, "shuffle"),  # it has not begun, and has other data and an order now
        (20, 0.05, 3, "balance"),
        (128, 3e-4, 3, "balance"),
    ]


def test_a_damaged_record_is_not_passed_over(stored, tmp_path):
    (tmp_path / "run" / "config.yaml").write_text("train: [")
    with pytest.raises(D3dsError, match=r"config\.yaml.*records the run's settings"):
        stored()


def test_a_comparison_tells_the_default_rate_from_the_schemas(tmp_path):
    settings = transformers.GPT2Config(vocab_size=257, **GPT2["settings"])
    transformers.GPT2LMHeadModel(settings).save_pretrained(tmp_path / "model")
    data = {"train": write_text(tmp_path / "a.jsonl", "abc", 99), "tokenizer": "bytes"}
    path = write(tmp_path, model={"name": str(tmp_path / "model")}, data=data)
    configs = [load_config(path, changes) for changes in ([], ["train.lr=3e-4"])]
    assert len({run_mark(config, Job(config, 1), with_seed=True) for config in configs}) == 2


def chats(folder, name, answers):
    records = [
        {"question": f"{name}{n:03}", "answer": "a" * size} for n, size in enumerate(answers)
    ]
    return write_records(folder / f"{name}.jsonl", records)


def job_of(folder, *overrides, **sections):
    return Job(load_config(write(folder, **sections), overrides), ranks=1)


def longest_in(folder, path):
    """Measured on the samples themselves, at a length that cuts nothing."""
    job = job_of(folder, data={"train": path, "seq_len": 1024}, train={"batch_size": 1})
    return max(len(sample.input_ids) for sample in job.listed[0].corpus)


@pytest.mark.parametrize("packing", [False, True])
def test_seq_len_is_the_longest_conversation_of_any_split(tmp_path, packing):
    data = {"train": chats(tmp_path, "t", range(200, 220)), "valid": chats(tmp_path, "v", [300])}
    job = job_of(tmp_path, data=data | {"packing": packing})
    assert job.config.data.seq_len == longest_in(tmp_path, data["valid"]) > 300
    assert job.cuts() == []


def test_a_validation_file_in_the_training_folder_is_not_trained_on(tmp_path):
    chats(tmp_path / "all", "t", range(20, 40))
    data = {"train": str(tmp_path / "all"), "valid": chats(tmp_path / "all", "v", [300])}
    job = job_of(tmp_path, data=data)
    assert job.listed[0].corpus.sources == [("t", 20)] and job.config.data.seq_len > 300


def test_text_keeps_its_length_and_stages_of_conversations_share_theirs(tmp_path):
    text = write_text(tmp_path / "text.jsonl", "abc", 400)
    short, long = chats(tmp_path, "s", [5] * 9), chats(tmp_path, "l", [300] * 9)

    def lengths(*stages):
        listed = [{"name": f"s{n}"} | stage for n, stage in enumerate(stages)]
        return [p.data.seq_len for p in job_of(tmp_path, stages=listed).config.phases]

    longest = longest_in(tmp_path, long)
    stages = [{"data": {"train": path}} for path in (text, short, long)]
    assert lengths(*stages) == [128, longest, longest]
    assert lengths({"data": {"train": [text, short]}}) == [128]
    replaying = stages[1] | {"replay": 0.5}
    assert lengths({"data": {"train": long, "seq_len": 999}}, replaying) == [999, longest]


def test_up_to_one_in_a_hundred_is_cut_at_the_context_and_more_are_refused(tmp_path):
    model = GPT2 | {"settings": GPT2["settings"] | {"n_positions": 100}}
    job = job_of(tmp_path, model=model, data={"train": chats(tmp_path, "a", [5] * 99 + [200])})
    assert job.config.data.seq_len == 100
    assert "of its 100 conversations, 1 lose their end" in warnings_of(job)[0]
    with pytest.raises(D3dsError, match=r"2 of 100 conversations .* set data\.seq_len to 100"):
        job_of(tmp_path, model=model, data={"train": chats(tmp_path, "b", [5] * 98 + [200] * 2)})


def test_only_what_is_too_long_counts_as_cut(tmp_path):
    records = [{"question": "q" * q, "answer": "a" * a} for q, a in [(1, 0), (99, 5), (1, 99)]]
    records += [{"question": str(n), "answer": "a"} for n in range(9)]
    data = {"train": write_records(tmp_path / "a.jsonl", records)}
    assert job_of(tmp_path, data=data).cuts() == []
    [line] = job_of(tmp_path, "data.seq_len=64", data=data).cuts()
    assert "1 lose their end and 1 are left out" in line


def test_long_conversations_bound_a_pass_unless_its_size_was_chosen(tmp_path):
    data = {"train": chats(tmp_path, "a", [5] * 9 + [900])}
    choices = [[], ["train.micro_batch_size=8"], ["data.seq_len=1000"], ["train.layout=fixed"]]
    bounds = [job_of(tmp_path, *own, data=data).config.train.micro_batch_tokens for own in choices]
    assert bounds == [4096, None, None, None]


def test_the_verdict_counts_every_warning(tmp_path):
    config = write(tmp_path, data={"train": chats(tmp_path, "a", range(1, 100))})
    assert cli("check", config).endswith("\nNo problems found.\n")
    shown = cli("check", config, "--set=train.decay_steps=3")  # this one goes to the log
    assert shown.endswith("\nThe config is valid. Read the 1 warning above.\n")
    shown = cli("check", config, "--set=data.seq_len=64")
    assert "but data.seq_len cuts conversations short" in shown.splitlines()[-1]


def test_a_real_run_keeps_its_length_through_an_amendment(ranks, tmp_path):
    run, first = tmp_path / "run", chats(tmp_path, "a", range(10, 110))
    longest = longest_in(tmp_path, first)
    config = write(tmp_path, data={"train": first}, train={"lr": 0.01}, deepspeed="zero0")
    assert "finished 10" in ranks[1].first(train_on_rank, config)
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert (saved["data"]["seq_len"], saved["schedule"]["policy"]) == (longest, "balance")
    assert [path.name for path in manifest.checkpoints_in(run / "checkpoints")] == [
        "step-00000010",
        "step-00000005",
    ]

    data = {"train": [first, chats(tmp_path, "b", [300] * 8)]}
    train = {"steps": 40, "lr_schedule": "constant"}
    config = write(tmp_path, data=data, train=train, deepspeed="zero0")
    log = ranks[1].first(train_on_rank, config, amend=True)
    cut = "of its 8 conversations, 8 lose their end"
    assert "finished 40" in log and cut in log and "train.lr = 0.01" in log
    assert cut in (run / "report.html").read_text()
    assert metrics_of(run)[-1]["lr"] == 0.01
    kept = list(map(manifest.checkpoint_step, manifest.checkpoints_in(run / "checkpoints")))
    assert len(kept) == 6 and kept[:2] == [40, 35] and kept[-1] == 5

    for short in ("checkpoints/step-35", "step-35"):
        assert (
            SourceCheckpoint.find(run / short).checkpoint == run / "checkpoints" / "step-00000035"
        )
    with pytest.raises(D3dsError, match=r"no checkpoint of step 36, only of 5, .*35, 40"):
        SourceCheckpoint.find(run / "checkpoints" / "step-36")
    with pytest.raises(D3dsError, match=r"is a checkpoint.*model\.checkpoint"):
        job_of(tmp_path, model={"name": str(run / "checkpoints" / "step-35")})
