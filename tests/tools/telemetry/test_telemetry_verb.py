"""`dsv41-stream telemetry`, on the stored sample and on made-up runs whose truth is known."""

import csv
import functools
import itertools
import json
import random
import re
import shutil
from html.parser import HTMLParser

import pytest
from recordings import SAMPLES, records

from dsv41_stream.common.sizes import format_size
from dsv41_stream.tools.cli import main
from dsv41_stream.tools.telemetry.replay import REPLAY_POLICIES

SAMPLE = SAMPLES / "telemetry-v1.jsonl.zst"
EXPERT_BYTES = 1_000_000
VALUES = 0, 1, -1, 99, 0.5, float("inf"), None, [], "x", True, 10**12, 10**400
TYPES = "header", "hint", "load", "route", "step", "abort", "transfer"


@pytest.fixture
def verb(capsys):
    def run(*args, code=0):
        assert main(["telemetry", *map(str, args)]) == code
        out, err = capsys.readouterr()
        return err if code else json.loads(out) if "--json" in args else out

    return run


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def made_up(path, visits, per_token, slots, seconds=lambda layer, misses: 0.001):
    """A run of `lru` over `visits`, a list of (layer, experts), with the sample's four layers."""
    header, step = records(SAMPLE)[0], records(SAMPLE, "step")[-1]
    header["model"] |= {"experts_per_token": per_token, "expert_bytes": [EXPERT_BYTES] * 4}
    header["plan"]["layout"]["counts"], header["policy"] = [slots], "lru"
    lines, held = [header], []
    for layer, experts in visits:
        missed = [expert for expert in experts if (layer, expert) not in held]
        wanted = [(layer, expert) for expert in experts]
        held = ([pair for pair in held if pair not in wanted] + wanted)[-slots:]
        route = {"type": "route", "phase": "decode", "layer": layer, "batch": 1}
        took = seconds(layer, len(missed))
        lines.append(route | {"experts": experts, "missed": missed, "seconds": took})
    total = sum(line["seconds"] for line in lines[1:])
    times = {"seconds": total, "compute_seconds": total / 2, "expert_wait_seconds": total / 2}
    return write(path, [*lines, step | times | {"tokens": len(visits) // 4}])


def test_a_run_and_its_replay_agree_from_the_command_line(narrow_granite, cli, tmp_path):
    path = tmp_path / "run.jsonl.zst"
    flags = "-p", "hello there", "-n", 12, "--ignore-eos", "--cache-slots", 9, "--telemetry", path
    run = json.loads(cli("run", narrow_granite, *flags, "--json").stdout)
    replay = json.loads(cli("telemetry", path, "--json").stdout)
    for key in ("expert_hits", "expert_misses"):
        assert replay[key] == replay["recorded"][key] == run[key] > 0
    assert replay["decode_tok_s"] == pytest.approx(run["decode_tok_s"], rel=0.01)


def test_the_sample_of_version_1_replays_as_it_ran(verb):
    routes, found = records(SAMPLE, "route"), verb(SAMPLE, "--json")
    misses = sum(len(route["missed"]) for route in routes)
    assert (found["expert_hits"], found["expert_misses"]) == (6 * len(routes) - misses, misses)
    assert re.search(rf"recorded +lru .* {misses:,} ", verb(SAMPLE))
    assert verb(SAMPLE, "--json", "--mem-budget", "8 gb")["slots"] == 96
    assert verb(SAMPLE, "--json", "--cache-slots", "1K", "--policy", "Belady")["slots"] == 96


@pytest.mark.parametrize("seed", range(5))
def test_belady_misses_as_few_as_any_choice_of_victims(verb, tmp_path, seed):
    rng = random.Random(seed)
    visits = [(n % 2, sorted(rng.sample(range(4), 2))) for n in range(24)]

    @functools.cache
    def fewest(n, held):
        if n == len(visits):
            return 0
        wanted = frozenset((visits[n][0], expert) for expert in visits[n][1])
        others = itertools.combinations(held - wanted, min(len(held - wanted), 3))
        return len(wanted - held) + min(fewest(n + 1, wanted.union(kept)) for kept in others)

    found = verb(made_up(tmp_path / "run", visits, 2, 5), "--policy", "belady", "--json")
    assert found["expert_misses"] == fewest(0, frozenset())


@pytest.mark.parametrize("stall", [-0.0006, 0.0005])
def test_speed_is_predicted_through_overlap_and_noise(verb, tmp_path, stall):
    rng = random.Random(0)
    visits = [(n % 4, sorted(rng.sample(range(9 + 2 * (n % 4)), 4))) for n in range(1600)]

    def seconds(layer, misses):  # the layers that miss most also compute longest
        return (0.0005 * (1 + layer) + stall * (misses > 0) + 0.001 * misses) * rng.uniform(
            0.7, 1.3
        )

    path = made_up(tmp_path / "run", visits, 4, 32, seconds)
    for slots in (8, 22, 42, 64):
        real = verb(made_up(tmp_path / "other", visits, 4, slots, seconds), "--json")["recorded"]
        guess = verb(path, "--cache-slots", slots, "--json")
        assert guess["decode_tok_s"] == pytest.approx(real["decode_tok_s"], rel=0.05)
    slower = made_up(tmp_path / "other", visits, 4, 32, lambda n, m: seconds(n, m) + 0.001 * m)
    guess = verb(path, "--read-speed", f"{500 * EXPERT_BYTES}B/s", "--json")
    assert guess["decode_tok_s"] == pytest.approx(verb(slower, "--json")["decode_tok_s"], rel=0.05)


def cycling(experts, count):
    """Visits that go round the first `experts` of each of four layers."""
    return [(n % 4, [n // 4 % experts]) for n in range(count)]


@pytest.mark.parametrize(
    ("visits", "miss_seconds", "advice"),
    [
        # Twice the memory leaves 96 misses of 960, and twice the drive halves the price of all.
        (cycling(24, 960), 0.009, r"Buy memory: .* 5\.3 times as fast, and .* 1\.8 times"),
        # Each expert is used once, so no memory helps.
        (cycling(24, 96), 0.009, r"Buy a drive: .* 1\.8 times as fast, and .* 1\.0 times"),
        (cycling(24, 960), 0.00005, "Buy neither"),
    ],
)
def test_the_advice_names_what_helps_most(verb, tmp_path, visits, miss_seconds, advice):
    path = made_up(tmp_path / "run", visits, 1, 8, lambda n, m: 0.001 + miss_seconds * m)
    *lines, step = records(path)
    step["expert_wait_seconds"] = miss_seconds * len(visits)
    step["compute_seconds"] = 0.001 * len(visits)
    summary = verb(write(path, [*lines, step]))
    assert re.search(advice, summary)
    assert f"misses at about {format_size(EXPERT_BYTES / miss_seconds)}/s" in summary


@pytest.mark.parametrize(
    ("device", "processor", "room", "advice"),
    [
        ("CPU", "EPYC", 1 << 40, r"Raise the budget: .* --mem-budget \d+M.* Buy neither"),
        ("CPU", "EPYC", 1, "Buy memory"),
        ("CPU", "AMD RYZEN AI MAX+ 395 w/ Radeon 8060S", 1, "Buy a drive: .* soldered"),
        ("AMD Radeon 8060S Graphics", None, None, "Buy a drive: .* soldered.* raise the budget"),
    ],
)
def test_the_advice_knows_the_host(verb, tmp_path, device, processor, room, advice):
    path = made_up(tmp_path / "run", cycling(24, 960), 1, 8, lambda n, m: 0.001 + 0.009 * m)
    header, *lines, step = records(path)
    header["plan"]["device"] = device
    if processor:  # as earlier releases did not record
        header["host"] = {"processor": processor, "most_budget_bytes": room}
    step |= {"expert_wait_seconds": 0.009 * 960, "compute_seconds": 0.001 * 960}
    assert re.match(advice, verb(write(path, [header, *lines, step])).splitlines()[-1])


def test_a_prompt_is_bound_by_its_compute_or_by_its_drive(verb, tmp_path):
    header, *routes, step = records(made_up(tmp_path / "run", cycling(24, 192), 1, 8))
    loading = {"type": "transfer", "bytes_read": 96 * EXPERT_BYTES, "seconds": 1}
    # Its 192 reads take 2 s, of which it waits for 1 and computes through the other.
    step |= {"tokens": 48, "seconds": 4, "compute_seconds": 3, "expert_wait_seconds": 1}
    prompt = [line | {"phase": "prefill"} for line in (*routes, step)]
    path = write(tmp_path / "run", [header, loading, *prompt])

    def seconds(*flags):
        return 48 / verb(path, "--json", *flags)["prefill_tok_s"]

    assert verb(path, "--json")["recorded"]["read_speed"] == pytest.approx(96 * EXPERT_BYTES)
    assert seconds() == pytest.approx(4)
    assert seconds("--cache-slots", 96) == pytest.approx(3.5)
    assert seconds("--read-speed", f"{192 * EXPERT_BYTES}B") == pytest.approx(3.5)
    assert seconds("--read-speed", f"{12 * EXPERT_BYTES}B") == pytest.approx(16)


def test_a_batch_counts_the_tokens_of_all_its_conversations(verb, tmp_path):
    header, *routes, step = records(made_up(tmp_path / "run", cycling(2, 4), 1, 8))
    segment = {"tokens": 1, "drafted": 0, "accepted": 0, "committed": True}
    rows = [route | {"batch": 3, "missed": []} for route in routes for _ in range(3)]
    step |= {"phase": "decode", "seconds": 0.5}
    steps = [
        step | {"segments": [segment] * 3},
        step | {"segments": [segment, segment | {"committed": False}]},
    ]
    path = write(tmp_path / "run", [header | {"version": 2}, *rows, *steps])
    recorded = verb(path, "--json")["recorded"]
    assert (recorded["decode_tok_s"], recorded["mean_batch"]) == (4, 2.5)
    assert "2.5 conversations a step" in verb(path)
    assert "2.5 conversations a step" in verb(path, "--html", "-")
    assert "conversations" not in verb(SAMPLE)


def test_the_csv_counts_every_expert(verb):
    rows = list(csv.DictReader(verb(SAMPLE, "--csv", "-").splitlines()))
    assert len(rows) == 96
    for row in rows:
        routes = [r for r in records(SAMPLE, "route") if r["layer"] == int(row["layer"])]
        assert int(row["uses"]) == sum(int(row["expert"]) in r["experts"] for r in routes)
        assert int(row["misses"]) == sum(int(row["expert"]) in r["missed"] for r in routes)


@pytest.mark.parametrize("flag", ["--csv", "--html"])
def test_an_export_replaces_only_an_earlier_one(verb, tmp_path, flag):
    recording = shutil.copy(SAMPLE, tmp_path / "run.jsonl.zst")
    beside = tmp_path / f"run.{flag[2:]}"
    beside.write_text("<!DOCTYPE html><title>Mine</title>")
    assert "--force" in verb(recording, flag, code=2) and "Mine" in beside.read_text()
    assert "the recording itself" in verb(recording, flag, recording, "--force", code=2)
    verb(recording, flag, "--force")
    verb(recording, flag)
    assert "Mine" not in beside.read_text()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]


def test_the_page_is_self_contained_and_a_name_stays_text(verb, tmp_path):
    header, *rest = records(SAMPLE)
    header["model"]["name"] = "<blink>é</blink>.gguf"
    verb(write(tmp_path / "run.jsonl", [header, *rest]), "--html")
    page = Page((tmp_path / "run.html").read_text("utf-8"))
    assert page.links == ["data:,"] and not {"blink", "script"} & set(page.tags)
    assert page.tags.count("svg") == 6  # two speeds by memory and by drive, hits, and the heat map
    assert page.tags.count("polyline") == 3 * len(REPLAY_POLICIES) + 2 * 2
    assert verb(SAMPLE).splitlines()[-1] in (tmp_path / "run.html").read_text("utf-8")
    decoded = [route for route in rest if route.get("phase") == "decode" and "layer" in route]
    assert page.tags.count("rect") == len({(r["layer"], e) for r in decoded for e in r["experts"]})


def test_a_file_cut_anywhere_gives_what_it_holds(verb, tmp_path):
    plain = write(tmp_path / "run.jsonl", records(SAMPLE)).read_bytes()
    for whole in (plain, SAMPLE.read_bytes()):
        for size in range(len(whole) // 3, len(whole), len(whole) // 12):
            (tmp_path / "cut").write_bytes(whole[:size])
            found = verb(tmp_path / "cut", "--json")
            assert found["expert_misses"] == found["recorded"]["expert_misses"]
    (tmp_path / "cut").write_bytes(plain[: plain.index(b"\n") + 9])
    assert "holds no step" in verb(tmp_path / "cut", "--html", "-")


def test_a_file_saved_on_windows_is_read(verb, tmp_path):
    path = write(tmp_path / "run.jsonl", records(SAMPLE))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert verb(path, "--json") == verb(SAMPLE, "--json")


def test_bad_requests_name_their_remedy(verb, tmp_path):
    copy, newer = shutil.copy(SAMPLE, tmp_path), records(SAMPLE)[0] | {"version": 4}
    for args, remedy in [
        ([tmp_path / "absent"], "Check the path"),
        ([write(tmp_path / "empty", [])], "is empty"),
        ([SAMPLES / "small.npz"], "not a recording"),
        ([write(tmp_path / "newer", [newer])], "Upgrade"),
        ([copy, "--cache-slots", 5], "at least that many"),
        ([copy, "--mem-budget", "1M"], "The least that would do"),
        ([copy, "--html", copy], "the recording itself"),
        ([copy, "--csv", "-", "--json"], "a file of its own"),
        ([copy, "--csv", tmp_path / "absent" / "x.csv"], "folder that exists"),
    ]:
        assert remedy in verb(*args, code=2)


@pytest.mark.parametrize("rounds", [120, pytest.param(1500, marks=pytest.mark.slow)])
def test_damage_is_refused_or_harmless(tmp_path, capsys, rounds):
    rng, path, codes = random.Random(rounds), tmp_path / "run.jsonl", set()
    lines = [json.dumps(record) for record in records(SAMPLE)]
    kinds = [[n for n, line in enumerate(lines) if f'"{kind}"' in line] for kind in TYPES]
    for _ in range(rounds):
        n = rng.choice(rng.choice(kinds))
        old = rng.choice(list(re.finditer(r'[\d.]+|"\w+"|\[[^\[\]]*\]', lines[n])))
        new = json.dumps(rng.choice(VALUES))
        changed = lines[n][: old.start()] + new + lines[n][old.end() :]
        path.write_text("\n".join([*lines[:n], changed, *lines[n + 1 :], ""]))
        codes.add(main(["telemetry", str(path), "--json"]))
    assert codes == {0, 2}
