import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, LlamaConfig

from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError

BYTES = load_tokenizer("bytes")
TEXTS = st.lists(st.text() | st.just("<|endoftext|>")).map("".join)


@pytest.fixture(scope="module")
def saved_bytes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    BYTES.save(folder)
    return load_tokenizer(str(folder)), AutoTokenizer.from_pretrained(folder)


@given(st.text())
def test_byte_ids_are_utf8_and_one_eos(text):
    [ids] = BYTES.encode([text])
    assert ids.tolist() == [*text.encode(), 256]
    assert BYTES.decode(ids[:-1]) == text


@given(TEXTS, st.data())
def test_the_saved_byte_tokenizer_gives_the_same_ids_and_masks(saved_bytes, text, data):
    reloaded, theirs = saved_bytes
    start = data.draw(st.integers(0, len(text.partition("<")[0])))
    spans = [[(start, len(text))]]
    [ids], [mask] = BYTES.encode_marked([text], spans)
    assert theirs(text).input_ids == ids.tolist()
    assert theirs.decode(ids) == text
    assert reloaded.encode_marked([text], spans)[1][0].tolist() == mask.tolist()


def test_the_saved_byte_tokenizer_keeps_its_special_ids_and_template(saved_bytes):
    reloaded, theirs = saved_bytes
    assert (len(theirs), theirs.eos_token_id, theirs.pad_token_id) == (257, 256, 256)
    assert theirs.chat_template == BYTES.chat_template
    assert reloaded.vocabulary_fingerprint == BYTES.vocabulary_fingerprint


def test_the_fingerprint_follows_the_content_and_not_the_path(gpt2, tmp_path):
    gpt2.save(tmp_path)
    assert load_tokenizer(str(tmp_path)).fingerprint == gpt2.fingerprint != BYTES.fingerprint
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert load_tokenizer(str(tmp_path)).fingerprint != gpt2.fingerprint


def test_stored_truncation_is_ignored_and_bos_is_kept(tmp_path):
    from tokenizers.processors import TemplateProcessing

    BYTES.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    theirs.add_special_tokens({"bos_token": "<s>"})
    theirs.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A <|endoftext|>", special_tokens=[("<s>", 257), ("<|endoftext|>", 256)]
    )
    theirs.backend_tokenizer.enable_truncation(4)
    theirs.save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path)).encode(["abcdef"])[0].tolist() == [257, *b"abcdef", 256]


@pytest.mark.parametrize("has_model_config", [False, True])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, has_model_config):
    if has_model_config:
        LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(D3dsError, match=f"tokenizer {tmp_path}"):
        load_tokenizer(str(tmp_path))
