"""Static orders and curricula on cases with known answers, and `d3ds order` on files."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from d3ds.config.order import MixConfig, OrderConfig, StaticMethod
from d3ds.errors import D3dsError
from d3ds.order.shuffle import shuffled_batches
from d3ds.order.static import arrange
from d3ds.order.weights import weights_by_step
from tests.support.orders import batches, mixture
from tests.support.runs import cli


def arranged(scores, method, **settings):
    return arrange(
        np.array(scores, float), OrderConfig(method=method, score="s", **settings), 0
    ).tolist()


@pytest.mark.parametrize(
    ("method", "settings", "expected"),
    [
        ("sort", {"ascending": False}, [11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]),
        ("folding", {}, [0, 5, 10, 1, 6, 11, 2, 7, 3, 8, 4, 9]),
        ("zigzag", {"layers": 3}, [0, 3, 6, 9, 10, 7, 4, 1, 2, 5, 8, 11]),
        ("str", {}, [0, 1, 2, 3, 6, 4, 7, 5, 8, 9, 10, 11]),
        ("saw", {"ratio": 0.25}, [0, 1, 3, 5, 6, 4, 2, 7, 9, 10, 8, 11]),  # its stretches overlap
    ],
)
def test_known_orders(method, settings, expected):
    assert arranged(range(12), method, **settings) == expected


def test_ties_keep_their_places_in_both_directions():
    assert arranged([1, 0, 1, 0], "sort") == [1, 3, 0, 2]
    assert arranged([1, 0, 1, 0], "sort", ascending=False) == [0, 2, 1, 3]


@pytest.mark.parametrize(
    ("front_is_high", "back_is_high"), [(False, True), (True, False), (True, True)]
)
def test_segments(front_is_high, back_is_high):
    order = arranged(
        range(100), "segment", front_is_high=front_is_high, back_is_high=back_is_high, back=20
    )
    ends = {(False, True): (range(10), range(80, 100)), (True, False): (range(90, 100), range(20))}
    front, back = ends.get((front_is_high, back_is_high), (range(70, 100), range(70, 100)))
    assert set(order[:10]) <= set(front)
    assert set(order[80:]) <= set(back)
    assert sorted(order[10:80]) not in (order[10:80], order[79:9:-1])


@pytest.mark.parametrize(("preset", "method"), [("str2_jit", "str"), ("saw2_jit", "saw")])
def test_a_preset_is_two_layers_with_jitter_inside_blocks(preset, method):
    plain, jittered = (
        np.reshape(o, (100, 10))
        for o in (arranged(range(1000), method, layers=2), arranged(range(1000), preset))
    )
    assert (np.sort(plain) == np.sort(jittered)).all()
    assert (plain != jittered).mean() > 0.8


@given(
    st.sampled_from(StaticMethod.__args__), st.integers(1, 40), st.integers(1, 9), st.floats(0, 2)
)
def test_every_order_is_a_permutation(method, size, number, ratio):
    settings = {
        "layers": number,
        "sections": number,
        "ratio": ratio,
        "jitter": number,
        "gumbel": ratio,
    }
    assert sorted(arranged(np.arange(size) % 3, method, **settings)) == list(range(size))


def test_in_training_each_epoch_is_the_shuffles_samples_in_order():
    settings = {"method": "sort", "score": "s"}
    order = mixture([22], 4, 8, order=settings, scores=lambda: -np.arange(22.0))
    ids = batches(order, 8).ravel().tolist()
    assert ids[:22] == list(range(21, -1, -1))
    assert ids[22:] == sorted(shuffled_batches(22, 4, 8, seed=0).ravel()[22:], reverse=True)
    assert batches(order, 8, length=2).ravel().tolist() == ids


@pytest.mark.parametrize(
    ("pacing", "limits"),
    [
        ("linear", [100, 280, 550, 1000]),
        ("root", [100, 502, 736, 1000]),
        ("stepwise", [100, 100, 550, 1000]),
    ],
)
@pytest.mark.parametrize("method", ["easy_to_hard", "hard_to_easy"])
def test_a_curriculum_draws_from_its_share(pacing, limits, method):
    settings = {"method": method, "score": "s", "pacing": pacing, "pacing_share": 0.5}
    order = mixture([1000], 100, 20, order=settings, scores=lambda: np.arange(1000.0))
    drawn = batches(order, 20)[[0, 2, 5, 15]]
    for batch, limit in zip(
        drawn if method == "easy_to_hard" else 999 - drawn, limits, strict=True
    ):
        assert len(set(batch)) == 100
        assert 0.9 * limit < batch.max() < limit


def test_temperature_and_weights_that_change_with_the_step():
    [(_, tempered)] = weights_by_step(MixConfig(temperature=2), "ab", [100, 900])
    assert tempered == pytest.approx([0.25, 0.75])
    order = mixture(
        [1000] * 2, 10, mix={"weights": {"a": 1, "b": 0}, "at": {100: {"a": 0, "b": 3}}}
    )
    drawn = batches(order, 140)
    assert (drawn >= 1000).reshape(7, -1).mean(axis=1) == pytest.approx(
        [0.1, 0.3, 0.5, 0.7, 0.9, 1, 1], abs=0.01
    )
    assert len(set(drawn.ravel())) == 1400
    assert (batches(order, 140, length=33) == drawn).all()


LINES = [
    b'{"s": 2, "text": "caf\\u00e9"}\n',
    b'{ "text":"caf\xc3\xa9" , "s":1e-1 }\r\n',
    b'{"S": "1.5"}\n',
]


@pytest.mark.parametrize(
    "content",
    [b"".join(LINES), b"\xef\xbb\xbf" + LINES[0] + b"\r\n" + LINES[1] + LINES[2].rstrip()],
    ids=["plain", "with a mark, a blank line and no last newline"],
)
def test_each_line_keeps_its_bytes(tmp_path, content):
    (path := tmp_path / "in.jsonl").write_bytes(content)
    cli("order", path, tmp_path / "out.jsonl", "--method", "sorting", "--score-field", "s")
    assert (tmp_path / "out.jsonl").read_bytes() == LINES[1] + LINES[2] + LINES[0]


@pytest.mark.parametrize("save", [gzip.compress, lambda text: text.decode().encode("utf-16")])
def test_other_forms_come_out_as_plain_lines(tmp_path, save):
    (tmp_path / "in").write_bytes(save(b"".join(LINES)))
    cli("order", tmp_path / "in", tmp_path / "out", "--method", "sort", "--score-field", "s")
    assert (tmp_path / "out").read_bytes().splitlines() == [LINES[n].rstrip() for n in (1, 2, 0)]


def test_a_yaml_file_with_data_efficacys_keys(tmp_path):
    (tmp_path / "in").write_text("".join(json.dumps({"m": {"q": -n}}) + "\n" for n in range(12)))
    keys = {"name": "x", "version": 1.0, "score_field": "m.q", "ascending": False, "seed": 4}
    keys |= {"folding_layer": 2, "num_sections": 3, "folding_ratio": 0.25, "window_size": 0}
    (tmp_path / "saw.yaml").write_text(json.dumps(keys))
    cli(
        "order",
        tmp_path / "in",
        tmp_path / "out",
        "--method",
        "saw",
        "--config",
        tmp_path / "saw.yaml",
    )
    found = [-json.loads(line)["m"]["q"] for line in (tmp_path / "out").read_text().splitlines()]
    assert found == [0, 1, 3, 5, 6, 4, 2, 7, 9, 10, 8, 11]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"t": 1}', "no value for 's'"),
        ('{"s": "high"}', "'high', which is no finite number"),
        ('{"s": true}', "True, which is no"),
        ('{"s": NaN}', "nan, which is no"),
        ('{"s": 1', "not valid JSON"),
        ("[" * 100_000, "nested deeper"),
    ],
    ids=range(6),
)
def test_a_bad_score_is_named_by_line_and_nothing_is_written(tmp_path, line, message):
    (tmp_path / "in").write_text('{"s": 1}\n\n' + line)
    with pytest.raises(D3dsError, match=f"in, line 3: .*{message}"):
        cli("order", tmp_path / "in", tmp_path / "out", "--method", "fold", "--score-field", "s")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
