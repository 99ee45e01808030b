import json
import sys

import pytest

FAKE_PEER = """#!{python}
import json, sys
open({log!r}, "a").write(" ".join(sys.argv[1:]) + "\\n")
print(json.dumps([{{"n_prompt": 20, "avg_ts": 50.0}}, {{"n_prompt": 0, "avg_ts": 5.0}}]))
"""
QUICK = "-p", 20, "-n", 4, "-r", 2, "--mem-budget", "400M"


def test_results_stand_beside_their_limits(cli, small):
    report = json.loads(cli("bench", small, *QUICK, "--cache-slots", 6, "--json").stdout)
    for phase, tokens in (("prefill", 20), ("decode", 4)):
        own = report[phase]
        assert own["tokens"] == tokens and len(own["runs_tok_s"]) == 2
        assert own["share_of_limit"] == pytest.approx(report[f"{phase}_tok_s"] / own["limit_tok_s"])
        busy = ["dense", "experts", "attention", "disk", "python"]
        assert list(own["breakdown"]) == [*busy, "stalled"]
        assert all(own["breakdown"][part] > 0 for part in busy)
        assert own["breakdown"]["stalled"] >= 0
        assert sum(own["breakdown"].values()) == pytest.approx(1)
    assert report["decode"]["bytes_read_per_token"] > 18 * 50_000  # nearly every route misses


def test_a_peer_takes_turns_with_the_engine(cli, small, tmp_path):
    peer, log = tmp_path / "llama bench", tmp_path / "log"
    peer.write_text(FAKE_PEER.format(python=sys.executable, log=str(log)))
    peer.chmod(0o755)
    done = cli("bench", small, *QUICK[:6], "--threads", 1, "--peer", peer, "--json")
    assert log.read_text() == f"-m {small} -p 20 -n 4 -t 1 -r 1 -o json\n" * 2
    decode = json.loads(done.stdout)["decode"]
    assert decode["peer_ratio"] == pytest.approx(sum(decode["runs_tok_s"]) / 10)
    absent = cli("bench", small, "--peer", tmp_path / "absent")
    assert absent.returncode == 2 and "llama-bench" in absent.stderr


def test_a_draft_is_compared_with_plain_decoding(cli, narrow_granite, tmp_path):
    (tmp_path / "prompt").write_text("the same, the same, the same")
    done = cli("bench", narrow_granite, *QUICK, "-f", tmp_path / "prompt", "--draft", "copy")
    assert "as fast as without the draft" in done.stdout
