"""`run --image`."""

import json

import numpy as np
import pytest
from picturing import image_part, png, saved

from dsv41_stream import Engine
from dsv41_stream.tools.cli import main

FLAGS = ["-p", "What?", "-n", "6", "--temperature", "0", "--ignore-eos", "--threads", "1", "--json"]


def test_it_answers_as_the_library_does(small, encoder, tmp_path, capsys):
    files = [png(seed=1), png(50, 200)]
    flags = ["--vision", str(encoder)]
    for number, data in enumerate(files):
        (tmp_path / f"{number}.png").write_bytes(data)
        flags += ["--image", str(tmp_path / f"{number}.png")]
    assert main(["run", str(small), *FLAGS, *flags]) == 0
    printed = json.loads(capsys.readouterr().out)

    content = [*map(image_part, files), {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": content}]
    with Engine.open(small, vision=encoder, context_length=512) as engine:
        *_, finished = engine.chat(messages, max_tokens=6, temperature=0, ignore_eos=True)
    assert printed["tokens"] == list(finished.tokens)
    assert printed["prompt_tokens"] == finished.prompt_tokens


def test_mistakes_name_their_remedy(small, encoder, tmp_path, capsys):
    photo = tmp_path / "photo.png"
    photo.write_bytes(png()[:300])
    for flags, words in [
        (["--image", photo], "--vision"),
        (["--vision", encoder, "--image", tmp_path / "absent.png"], "Check the path"),
        (["--vision", encoder, "--image", photo, "--raw"], "--raw"),
        (["--vision", encoder, "--image", photo], "photo.png: An image is damaged"),
    ]:
        assert main(["run", str(small), *FLAGS, *map(str, flags)]) == 2
        assert words in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "side", "options"),
    [
        ("PNG", 8192, {"compress_level": 1}),
        ("JPEG", 6100, {"progressive": True, "subsampling": 0}),
        ("WEBP", 4400, {"lossless": True, "method": 0}),
    ],
)
def test_the_largest_images_decode_inside_their_room(
    cli,
    small,
    encoder,
    tmp_path,
    kind,
    side,
    options,
):
    def peak(data):
        (tmp_path / "image").write_bytes(data)
        done = cli("run", small, *FLAGS, "--vision", encoder, "--image", tmp_path / "image")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["peak_memory_bytes"]

    large = saved(np.full((side, side, 3), 90, np.uint8), kind, **options)
    assert peak(large) - peak(png()) <= 384 << 20
