import contextlib
import json
import random
import subprocess
import sys

import pytest
import tokenizers
from chatting import Script
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_files import edited
from serving import serving

from dsv41_stream import Engine, StreamError
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tokenizer import Tokenizer, end_tokens
from dsv41_stream.tools.synth.vocabulary import toy_vocabulary


@contextlib.contextmanager
def tokenizer_of(path):
    model = open_model(path)
    with contextlib.closing(model.files):
        yield Tokenizer(model)


@pytest.fixture(scope="module")
def toy(small):
    with tokenizer_of(small) as tokenizer:
        yield tokenizer


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text() | st.sampled_from(["<think>", "<｜User｜>", "\0", "\r\n"])).map("".join))
def test_text_comes_back_whole_and_token_by_token(toy, text):
    tokens = toy.encode(text)
    assert toy.decode(tokens) == toy.decode(toy.encode(text, special=False)) == text
    stream = toy.stream()
    assert "".join(map(stream.push, tokens)) == text
    assert stream.flush() == ""


def test_a_special_token_is_one_id_unless_it_is_taken_as_text(toy):
    for spelling in ("<｜User｜>", "</think>", "｜DSML｜", "<｜end▁of▁sentence｜>"):
        (token,) = toy.encode(spelling)
        assert token not in toy.encode(spelling, special=False)


@pytest.mark.parametrize("alphabet", ["ab", "abcdefgh", "0123456789", "ab12", "潮ab", " \n", "🌊!"])
def test_a_long_text_with_no_end_of_a_word_gets_the_same_ids_in_pieces(toy, monkeypatch, alphabet):
    text = "".join(random.Random(0).choices(alphabet, k=3000))
    whole = toy.encode(text)
    for name, size in [("_SHORTEST_PIECE", 16), ("_OVERLAP", 16), ("_LONGEST_PIECE", 101)]:
        monkeypatch.setattr(f"dsv41_stream.tokenizer.{name}", size)
    assert toy.encode(text) == whole


def test_a_lone_surrogate_becomes_a_replacement_character(toy):
    assert toy.decode(toy.encode("a\ud800b\ud83c\udf0a")) == "a\ufffdb🌊"


def test_a_stream_holds_back_an_unfinished_character(toy):
    stream, tokens = toy.stream(), toy.encode("🌊")
    assert [stream.push(token) for token in tokens] == ["", "", "", "🌊"]
    assert (stream.push(tokens[0]), stream.flush()) == ("", "\ufffd")


@pytest.mark.parametrize("token", [-1, 512, 1.0, "a"])
def test_a_bad_id_is_refused(toy, token):
    with pytest.raises(StreamError, match="0 to 511"):
        toy.decode([token])


def test_a_file_that_names_no_pre_tokenizer_gets_its_architectures(tmp_path, narrow_granite):
    toy = toy_vocabulary()
    tokens = list(toy.tokens)
    tokens[tokens.index(toy.merges[-1].replace(" ", ""))] = "34"

    def count(pre):
        keys = {"pre": pre, "tokens": tokens, "merges": ["3 4"]}
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        with tokenizer_of(edited(tmp_path / "m.gguf", keys)) as tokenizer:
            return len(tokenizer.encode("1234", special=False))

    assert count(None) == count("joyai-llm") == 4  # DeepSeek cuts digits into threes
    assert count("gpt-2") == 3

    granite = tmp_path / "granite.gguf"
    granite.write_bytes(narrow_granite.read_bytes().replace(b"ggml.pre", b"ggml.xxx"))
    with tokenizer_of(granite) as unnamed, tokenizer_of(narrow_granite) as named:
        assert unnamed.encode("It's the tide.") == named.encode("It's the tide.")


def test_first_and_last_tokens_come_from_the_metadata(small):
    model = open_model(small)
    with contextlib.closing(model.files):
        assert (Tokenizer(model).bos, end_tokens(model)) == (0, {1})


def awkward_texts():
    """The long ones cross the cuts at which text is encoded piece by piece."""
    bits = [" ", "  ", "\n", "\r\n", "\t", "12345", " 7", "it's", "Word", "...", "(x)", "_a", "\0"]
    bits += ["你好", "，", "。", "こん", "é", "e\u0301", "🌊", "مرحبا", "²", "\xa0", "\U000e0041"]
    bits += ["<think>", "<｜User｜>", "<|end_of_role|>", "<filename>", "<dsml:"]
    rng = random.Random(0)
    return ["".join(rng.choices(bits, k=size)) for size in [*range(200), *[30_000] * 4]]


def assert_same_ids(path, official):
    official = tokenizers.Tokenizer.from_file(str(official))
    with tokenizer_of(path) as tokenizer:
        for text in awkward_texts():
            ids = official.encode(text, add_special_tokens=False).ids
            assert tokenizer.encode(text) == ids
            assert tokenizer.decode(ids) == official.decode(ids, skip_special_tokens=False)


@pytest.fixture(scope="module")
def real_vocabulary(shared, tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "real.gguf"
    command = [sys.executable, shared / "conformance/make_model.py", "small", path]
    subprocess.run([*command, "--tokenizer", shared / "data/tokenizer.json"], check=True)
    yield path
    path.unlink()


@pytest.mark.slow
def test_v41_ids_are_the_official_tokenizers(real_vocabulary, shared):
    assert_same_ids(real_vocabulary, shared / "data/tokenizer.json")


@pytest.mark.slow
def test_demo_ids_are_the_official_tokenizers(demo):
    from dsv41_stream.tools.demo import download

    assert_same_ids(demo, download() / "tokenizer.json")


@pytest.mark.slow
def test_the_engine_reads_the_ids_of_every_chat_vector(real_vocabulary, shared, monkeypatch):
    vectors = json.loads((shared / "data/chat_vectors.json").read_text())["vectors"]
    assert len(vectors) == 16
    with Engine.open(real_vocabulary, threads=1) as engine, serving(engine) as clients:
        script = Script(engine, monkeypatch)
        for vector in vectors:
            clients.chat(vector["request"]["messages"], extra_body=vector["request"])
            assert script.prompts[-1] == vector["token_ids"], vector["name"]
