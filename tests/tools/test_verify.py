"""`dsv41-stream verify`, on answers laid out as the published ones are."""

import json
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import gguf
import numpy as np
import pytest

from dsv41_stream import Engine
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.demo import download
from dsv41_stream.tools.doctor import bug_report
from dsv41_stream.tools.verify import published
from dsv41_stream.tools.verify.scoring import Totals
from dsv41_stream.tools.verify.verdict import judge

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Übersetze ins Französische: Der Zug fährt um acht Uhr ab.",
    "List four rivers of Asia, and the sea that each flows into.",
    "A crate holds 24 pears. How many crates do 312 pears fill? Explain.",
    "Rewrite this more politely: send me the report today, or else we cancel the order.",
]
OWN = "answers/of-mine"
SPECIAL_TOKEN = "<｜｜end▁of▁sentence｜｜>"  # as the service spells it, which no vocabulary does


def log_softmax(logits):
    shifted = logits.astype(float) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def write_answers(root, folder, answers, spelling):
    """`answers` has (prompt, its length, tokens, their logits). Returns the manifest's folder."""

    def described(token, logprobs):
        data = spelling(int(token))
        return {"token": ascii(data), "logprob": logprobs[token], "bytes": list(data)}

    lines = ["# id\tprompt_file\tcontinuation_file\tresponse_file"]
    for number, (prompt, prompt_tokens, tokens, logits) in enumerate(answers):
        content = []
        for token, logprobs in zip(tokens, log_softmax(logits), strict=True):
            top = [described(each, logprobs) for each in np.argsort(-logprobs)[:20]]
            top.append(
                {"token": SPECIAL_TOKEN, "logprob": -30.0, "bytes": list(SPECIAL_TOKEN.encode())}
            )
            content.append(described(token, logprobs) | {"top_logprobs": top})
        response = {
            "choices": [{"logprobs": {"content": content}}],
            "usage": {"prompt_tokens": prompt_tokens},
        }
        files = {
            f"{folder}/prompts/{number}.txt": prompt.encode(),
            f"{folder}/continuations/{number}.txt": b"".join(map(spelling, tokens)),
            f"{folder}/responses/{number}.json": json.dumps(response).encode(),
        }
        for name, data in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
        lines.append("\t".join([f"case_{number}", *files]))
    (root / folder / "manifest.tsv").write_text("\n".join(lines) + "\n")
    return root / folder


@pytest.fixture(scope="module")
def service(small):
    return answers_of(small)


def answers_of(model):
    """What a model answers, and how it spells a token."""
    answers = []
    with Engine.open(model, threads=1, context_length=128) as engine, engine.context() as context:
        for seed, text in enumerate(PROMPTS[:4]):
            prompt = engine.encode_chat([{"role": "user", "content": text}], think="off")
            context.reset()
            context.feed(prompt)
            tokens = list(context.generate(max_tokens=12, seed=seed, top_k=3, ignore_eos=True))
            context.reset()
            logits = context.feed(prompt + tokens[:-1], all_logits=True)[-len(tokens) :]
            answers.append((text, len(prompt), tokens, logits))
        spellings = list(map(engine.token_bytes, range(engine.vocab_size)))
    return answers, spellings.__getitem__


@pytest.fixture
def verify(capsys):
    def run(*args, status=0):
        assert main(["verify", "--threads", "1", *map(str, args)]) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in args else out + err

    return run


def test_the_figures_are_those_of_their_definitions(verify, small, service, tmp_path):
    answers, spelling = service
    rng = np.random.default_rng(0)
    noisy = [(*rest, logits + rng.normal(0, 0.7, logits.shape)) for *rest, logits in answers]
    ours, theirs = (log_softmax(np.vstack([a[3] for a in each])) for each in (answers, noisy))
    tokens = np.concatenate([answer[2] for answer in answers])
    shared = np.take_along_axis(np.minimum(ours, theirs), np.argsort(-theirs)[:, :20], axis=1)
    want = {
        "nll": -ours[range(len(tokens)), tokens].mean(),
        "top_token_agreement": (ours.argmax(1) == theirs.argmax(1)).mean(),
        "overlap": np.exp(shared).sum(1).mean(),
    }
    in_repository = write_answers(tmp_path / "clone", OWN, noisy, spelling)
    copied_out = shutil.copytree(in_repository, tmp_path / "my copy")
    manifest = copied_out / "manifest.tsv"
    manifest.write_text(manifest.read_text(), encoding="utf-16", newline="\r\n")
    for folder, flags in [(in_repository, []), (copied_out, ["--draft", "copy", "--contexts", 3])]:
        report = verify(small, "--answers", folder, "--json", *flags, status=1)
        assert {key: report[key] for key in want} == pytest.approx(want, rel=1e-5)
        assert report["tokens"] == 48 and report["mean_batch"] > 1


def test_answers_of_another_revision_show_only_a_broken_engine(verify, small, service, tmp_path):
    answers, spelling = service
    flatter = [(*rest, 0.8 * logits) for *rest, logits in answers]
    flags = small, "--answers", write_answers(tmp_path, published.FOLDER, flatter, spelling)
    assert "further from the service" in verify(*flags, status=1)
    said = verify(*flags, "--revision", 1017)
    assert "another revision (september)" in said and "0.397" in said and "antirez/ds4" in said
    write_answers(tmp_path, published.FOLDER, [(*a[:3], a[3][:, ::-1]) for a in answers], spelling)
    assert verify(*flags, "--revision", 1017, "--json", status=1)["verdict"] == "broken"


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        self.server.asked.append(self.path)


def test_the_answers_are_fetched_once_from_the_pinned_commit(
    verify, small, narrow_granite, service, tmp_path, monkeypatch
):
    repository = tmp_path / "antirez/ds4/aba2f944bd6796824fb082daecda2fb32696fc2a"
    folder = write_answers(repository, published.FOLDER, *service)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("DSV41_ANSWERS_SERVER", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "There is no V4.1" in verify(status=2)
        assert "not V4.1" in verify(narrow_granite, status=2) and not server.asked
        away = (folder / "responses/3.json").rename(tmp_path / "away")
        assert "404" in verify(small, status=1)
        away.rename(folder / "responses/3.json")
        server.asked.clear()
        report = verify(small, "--json")
        server.shutdown()
    assert [path.rpartition("/")[2] for path in server.asked] == ["3.json"]
    assert (report["verdict"], report["cases"], report["top_token_agreement"]) == ("right", 4, 1)
    assert report["overlap"] == pytest.approx(report["service"]["overlap"])


def test_v4_gets_its_own_answers_which_have_no_probabilities(verify, small_v4, private_cache):
    answers, spelling = answers_of(small_v4)
    fetched = private_cache / "dsv41-stream/answers" / published.COMMIT
    folder = "gguf-tools/quality-testing/data/flash"
    write_answers(fetched, folder, answers, spelling)
    report = verify(small_v4, "--json")
    assert (report["verdict"], report["answers_revision"], report["ds4"]) == (
        "right",
        "current",
        None,
    )
    assert "another revision (current)" in verify(small_v4, "--revision", "preview")
    assert published.answers_for("current", 384).folder.name == "pro-0813"

    # At temperature 0 the service gives its own token all of the probability.
    greedy = Totals(tokens=100, nll=40, top_tokens=100, top_agreed=85, overlap=75, larger_mass=100)
    assert judge(greedy, "current", "current").name == "not broken"
    assert judge(replace(greedy, service_nll=10), "current", "current").name == "degraded"
    assert judge(replace(greedy, top_agreed=40), "current", "current").name == "broken"


def test_answers_that_cannot_be_used_are_named(verify, small, service, tmp_path):
    answers, spelling = service
    folder = write_answers(tmp_path, OWN, answers, lambda token: b"no such token")
    flags = small, "--answers", folder
    assert "vocabulary" in verify(*flags, status=2)
    write_answers(tmp_path, OWN, answers, spelling)
    assert "No case fits" in verify(*flags, "--context-length", 16, status=2)
    (folder / "prompts/0.txt").write_text("1 2 " * 100)
    assert verify(*flags, "--context-length", 128, "--json")["skipped_cases"] == 1
    (folder / "responses/1.json").write_text('{"choices": [{"logprobs": null}]}')
    assert "1.json is not a Chat Completions response" in verify(*flags, status=2)
    (folder / "prompts/2.txt").unlink()
    assert "2.txt, which is not there" in verify(*flags, status=2)
    assert "manifest.tsv is not there" in verify(small, "--answers", tmp_path, status=2)


@pytest.mark.slow
def test_a_doctors_report_includes_it(small, service, tmp_path, monkeypatch):
    monkeypatch.setattr(bug_report, "SECONDS", 0)  # for the GPU and the benchmark
    folder, path = write_answers(tmp_path, OWN, *service), tmp_path / "report.json"
    assert main(["doctor", str(small), "--report", str(path), "--answers", str(folder)]) == 0
    assert json.loads(path.read_text())["verify"]["verdict"] == "right"


def answers_of_transformers(root):
    """The demo's own answers in float32, sampled at temperature 1 as the published ones were."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = AutoTokenizer.from_pretrained(download(), padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(download(), dtype=torch.float32)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    torch.manual_seed(0)
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": 24, "max_new_tokens": 24}
    made = model.generate(**inputs, **sampling, output_logits=True, return_dict_in_generate=True)
    lengths = inputs["attention_mask"].sum(1).tolist()
    tokens, logits = made.sequences[:, -24:].tolist(), torch.stack(made.logits, 1).numpy()
    byte_of = {symbol: byte for byte, symbol in bytes_to_unicode().items()}

    def spelling(token):
        return bytes(byte_of[symbol] for symbol in tokenizer.convert_ids_to_tokens(token))

    return write_answers(root, OWN, zip(PROMPTS, lengths, tokens, logits, strict=True), spelling)


@pytest.mark.slow
def test_the_demo_passes_on_cpu_and_fails_with_a_wrong_rope_base(verify, demo, tmp_path):
    flags = "--answers", answers_of_transformers(tmp_path), "--backend", "cpu", "--json"
    right = verify(demo, *flags, "--context-length", 256)
    faulty = shutil.copy(demo, tmp_path / "faulty.gguf")
    try:
        base = gguf.GGUFReader(faulty, "r+").fields["granitemoe.rope.freq_base"]
        base.parts[base.data[0]][0] = 10_000  # the usual default, in place of 1,500,000
        wrong = verify(faulty, *flags, "--context-length", 256, status=1)
    finally:
        faulty.unlink()
    print(right, wrong, sep="\n")
    assert right["verdict"] == "right" and right["tokens"] == 144 and right["mean_batch"] > 1
    assert not wrong["passed"] and wrong["nll"] > right["nll"]
