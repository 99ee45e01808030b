"""The file that `/save` writes."""

import io
import json

import pytest
from PIL import Image
from recordings import SAMPLES

from dsv41_stream import InputError
from dsv41_stream.tools.run.conversation import Conversation, Turn

SAMPLE = SAMPLES / "chat-v1.json"


def test_the_sample_of_version_1_opens_and_survives_saving(tmp_path):
    loaded = Conversation.load(SAMPLE)
    turns = [Turn("Grüße", "Hallo."), Turn("2+2?", "4", "Add them.")]
    assert loaded == Conversation("Be brief.", turns, hidden=1)
    loaded.save(tmp_path / "chat.json")
    assert Conversation.load(tmp_path / "chat.json") == loaded


def test_the_sample_of_version_2_opens_with_its_image():
    [turn] = Conversation.load(SAMPLES / "chat-v2.json").turns
    assert (turn.question, turn.answer) == ("Which colour?", "Red.")
    assert [Image.open(io.BytesIO(data)).size for data in turn.images] == [(3, 2)]


@pytest.mark.parametrize(
    "change, remedy",
    [
        ({"version": 3}, "Upgrade"),
        ({"format": "other"}, "/save wrote"),
        ({"hidden_turns": 3}, "/save wrote"),
        ({"messages": "hi"}, "/save wrote"),
        ({"messages": [{"role": "user", "content": "alone"}]}, "/save wrote"),
        ({"messages": [{"role": "system", "content": 5}], "hidden_turns": 0}, "/save wrote"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, remedy):
    (tmp_path / "chat.json").write_text(json.dumps(json.loads(SAMPLE.read_bytes()) | change))
    with pytest.raises(InputError, match=remedy):
        Conversation.load(tmp_path / "chat.json")
