"""Prefix reuse: what is read again, and that it never changes an answer."""

import errno
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from chatting import Answer, assistant, prose, system, user

from dsv41_stream import Engine, StreamError
from dsv41_stream.common import atomic
from dsv41_stream.errors import Cancelled


def open_engine(model, **options):
    return Engine.open(model, context_length=2048, threads=1, **options)


@pytest.fixture(scope="module", params=["small", "narrow_granite"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def cold(model):
    with open_engine(model) as engine:
        yield engine


def ask(engine, messages, watch=bool, **options):
    options = {"think": "off", "max_tokens": 14, "seed": 1, "ignore_eos": True} | options
    read = [0]

    def progress(done, total):
        read.append(total)
        watch(done)

    answer = Answer(engine.chat(messages, progress=progress, **options))
    assert read[-1] == answer.end.prompt_tokens - answer.end.cached_tokens
    return answer


@pytest.fixture
def checked(cold):
    """Asks, and holds the answer to that of a cold read."""

    def checked(engine, messages, **options):
        answer, expected = (
            ask(engine, messages, **options),
            ask(cold, messages, reuse=False, **options),
        )
        assert (answer.end.tokens, expected.end.cached_tokens) == (expected.end.tokens, 0)
        return answer

    return checked


def take_turns(engine, checked, count, rounds=3, **options):
    chats, read = [[] for _ in range(count)], [0] * count
    for turn in range(rounds):
        for i, chat in enumerate(chats):
            chat.append(user(prose(f"{turn} {i}", 60)))
            answer = checked(engine, chat, **options)
            assert answer.end.cached_tokens >= read[i] - 4
            read[i] = answer.end.prompt_tokens
            chat.append(assistant(answer.text) | {"reasoning_content": answer.reasoning})
    return chats, read


@pytest.mark.parametrize("think", ["off", "high"])
def test_conversations_that_take_turns_each_go_on(model, checked, think):
    with open_engine(model, contexts=3) as engine:
        take_turns(engine, checked, 3, think=think)


@pytest.mark.parametrize("contexts", [1, 2])
def test_a_retry_an_edit_and_a_shared_system_prompt_resume(model, checked, contexts):
    rules, start = system(prose(0, 150)), [user(prose(1, 100)), assistant("Yes.")]
    with open_engine(model, contexts=contexts) as engine:
        first = checked(engine, [rules, *start, user(prose(2, 50))]).end
        retry = checked(engine, [rules, *start, user(prose(2, 50))], seed=2).end
        assert (first.cached_tokens, retry.cached_tokens) == (0, first.prompt_tokens - 1)
        edit = checked(engine, [rules, *start, user(prose(2, 25) + "x" * 25)]).end
        assert edit.cached_tokens >= first.prompt_tokens - 50 - 16
        assert checked(engine, [rules, user("Another")]).end.cached_tokens > 150


def test_sharing_a_system_prompt_leaves_the_other_conversation_whole(model, checked):
    chat = [system(prose(0, 80)), user(prose(1, 80))]
    with open_engine(model, contexts=2) as engine:
        first = checked(engine, chat).end
        assert checked(engine, [chat[0], user("Another")]).end.cached_tokens > 80
        again = checked(engine, [*chat, assistant("Yes."), user("More")]).end
    assert again.cached_tokens >= first.prompt_tokens - 4


def test_prompts_that_differ_only_in_their_last_word_are_two_conversations(small):
    with open_engine(small, contexts=2) as engine:
        first = ask(engine, [user("Story 1")]).end
        ask(engine, [user("Story 2")])
        assert ask(engine, [user("Story 1")]).end.cached_tokens == first.prompt_tokens - 1


def test_the_oldest_conversation_makes_room_even_if_it_is_the_best_start(small):
    rules = system(prose(0, 30))
    with open_engine(small, contexts=2) as engine:
        ask(engine, [rules, user("Oldest")])
        recent = ask(engine, [user(prose(1, 30))]).end
        assert ask(engine, [rules, user("New")]).end.cached_tokens > 30
        assert ask(engine, [user(prose(1, 30))]).end.cached_tokens == recent.prompt_tokens - 1


def test_the_host_gets_idle_contexts_and_a_clear_error_past_them(small):
    with open_engine(small, contexts=2) as engine:
        for seed in range(2):
            ask(engine, [user(prose(seed, 30))])
        with engine.context(), engine.context(), pytest.raises(StreamError, match="contexts"):
            ask(engine, [user("x")])
        assert ask(engine, [user("x")]).end.tokens


def test_an_abandoned_answer_frees_its_context(small):
    with open_engine(small, contexts=1) as engine:
        events = engine.chat([user(prose(0, 40))], think="off", seed=1, ignore_eos=True)
        next(events)
        del events
        gc.collect()
        assert ask(engine, [user(prose(0, 40))]).end.cached_tokens >= 40
        assert engine.stats().decode_tokens < 1500  # it did not run to the end of the context


def test_one_thread_reads_two_chats_in_turn_on_one_context(small):
    def chat(text):
        return engine.chat([user(text)], think="off", max_tokens=12, seed=1, ignore_eos=True)

    with open_engine(small, contexts=1) as engine:
        alone = [list(chat(text))[-1].tokens for text in ("One", "Two")]
        both = zip(*itertools.zip_longest(chat("One"), chat("Two")), strict=True)
        assert [Answer(events).end.tokens for events in both] == alone


def test_short_chats_evict_each_other_before_a_long_one_but_not_for_ever(small):
    long = [user(prose(0, 400))]
    with open_engine(small, contexts=3) as engine:
        first = ask(engine, long).end
        for seed in range(1, 6):
            ask(engine, [user(prose(seed, 10))], max_tokens=1)
        assert ask(engine, long).end.cached_tokens == first.prompt_tokens - 1
        for seed in range(6, 20):
            ask(engine, [user(prose(seed, 100))], max_tokens=1)
        assert ask(engine, long).end.cached_tokens < 10


def test_checkpoints_cost_no_second_sweep(model, checked):
    rules = system(prose(0, 100))
    earlier = [rules, user(prose(1, 100)), assistant(prose(2, 100))]
    with open_engine(model, cache_slots=8, wave=1024) as engine:
        ask(engine, [*earlier, user(prose(3, 100))], max_tokens=0)
        assert engine.stats().expert_misses <= engine._core.loaded.model.experts.count
        assert checked(engine, [*earlier, user("Edited")]).end.cached_tokens > 300
        assert checked(engine, [rules, user("Another")]).end.cached_tokens > 100


def test_a_chat_can_be_cancelled_while_it_waits(small):
    with open_engine(small, contexts=1) as engine, ThreadPoolExecutor(1) as thread:
        events, cancel = engine.chat([user("a")], think="off", ignore_eos=True), threading.Event()
        next(events)
        waiting = thread.submit(ask, engine, [user("b")], cancel=cancel)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        cancel.set()
        assert isinstance(waiting.exception(30), Cancelled)


def hang_up(engine, chat, after):
    """Leaves once `after` tokens have been read."""
    cancel = threading.Event()
    with pytest.raises(Cancelled):
        ask(engine, chat, cancel=cancel, watch=lambda done: done > after and cancel.set())


@pytest.mark.parametrize("disturbed", [False, True], ids=["paused", "workspace taken"])
def test_a_retry_takes_over_the_prompt_that_was_left(model, checked, disturbed):
    chat = [system(prose(0, 100)), user(prose(1, 700))]
    with open_engine(model, wave=300) as engine:
        hang_up(engine, chat, after=680)
        if disturbed:
            ask(engine, [user(prose(2, 100))])
        assert checked(engine, chat).end.cached_tokens == 600


def test_a_client_that_never_waits_for_a_whole_wave_still_gets_its_answer(small):
    chat = [user(prose(1, 700))]
    records = []
    with open_engine(small, on_record=records.append) as engine:
        for layers in (1, 2, 3):
            hang_up(engine, chat, after=layers * 700 // 5 - 10)
        resumed = ask(engine, chat).end
        waves = [r for r in records if r["type"] == "step" and r["phase"] == "prefill"]
        assert len(waves) == 1
        assert resumed.tokens == ask(engine, chat, reuse=False).end.tokens


def test_another_prompt_resumes_from_the_checkpoint_of_one_that_was_left(small):
    rules = system(prose(0, 100))
    other = [rules, user("Another")]
    with open_engine(small, wave=64, contexts=1) as engine:
        hang_up(engine, [rules, user(prose(1, 300))], after=200)
        resumed = ask(engine, other).end
        assert resumed.cached_tokens > 100
        assert resumed.tokens == ask(engine, other, reuse=False).end.tokens


@pytest.mark.slow
def test_more_threads_than_contexts_all_get_their_own_answers(model, cold):
    chats = [[system(prose(0, 50)), user(prose(i % 5, 40))] for i in range(12)]
    with open_engine(model, contexts=2) as engine, ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda chat: ask(engine, chat).end.tokens, chats))
    assert answers == [ask(cold, chat, reuse=False).end.tokens for chat in chats]


def open_with_state(model, folder, cap=1 << 30, **options):
    options = {"context_length": 2048, "threads": 1, "contexts": 1} | options
    return Engine.open(model, state_dir=folder, state_size=cap, **options)


def test_conversations_beyond_the_contexts_go_on_from_disk(model, checked, tmp_path, caplog):
    with open_with_state(model, tmp_path) as engine:
        chats, read = take_turns(engine, checked, 3, rounds=2, think="high")
    assert len(list(tmp_path.iterdir())) == 3  # earlier turns are replaced
    with open_with_state(model, tmp_path) as engine:
        follow_up = checked(engine, [*chats[0], user("More")], think="high").end
        edit = checked(engine, [*chats[1][:2], user("Other")], think="high").end
    assert follow_up.cached_tokens >= read[0] - 4 and edit.cached_tokens >= read[1] - 60 - 16
    assert not caplog.messages


def test_the_oldest_conversations_leave_the_disk_first(small, tmp_path):
    with open_with_state(small, tmp_path) as engine:
        ask(engine, [user(prose(0, 100))])
    cap = int(next(tmp_path.iterdir()).stat().st_size * 2.5)
    (tmp_path / "mine.context").write_text("not the engine's")
    with open_with_state(small, tmp_path, cap) as engine:
        for seed in (1, 2):
            ask(engine, [user(prose(seed, 100))])
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= cap
    assert (tmp_path / "mine.context").exists()
    with open_with_state(small, tmp_path) as engine:
        reused = [ask(engine, [user(prose(seed, 100))]).end.cached_tokens for seed in range(3)]
    assert [count > 99 for count in reused] == [False, True, True]


def test_a_bad_state_folder_costs_only_the_reuse(model, checked, tmp_path, caplog):
    chat = [user(prose(0, 60))]
    folder = tmp_path / "state"
    with open_with_state(model, folder) as engine:
        ask(engine, chat)
    with open_with_state(model, folder, kv="f32") as engine:  # not its file: left alone
        assert ask(engine, chat).end.cached_tokens == 0
    assert (len(list(folder.iterdir())), caplog.messages) == (2, [])
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    with open_with_state(model, folder) as engine:
        assert checked(engine, chat).end.cached_tokens == 0
        folder.rename(tmp_path / "gone")
        folder.touch()
    dropped, unsaved = caplog.messages
    assert "dropped" in dropped and "not saved" in unsaved


def test_a_deleted_state_folder_is_made_again(small, tmp_path):
    chat = [user(prose(0, 60))]
    with open_with_state(small, tmp_path / "state") as engine:
        ask(engine, chat)
        (tmp_path / "state").rmdir()
    with open_with_state(small, tmp_path / "state") as engine:
        assert ask(engine, chat).end.cached_tokens > 60


def test_a_drive_smaller_than_the_cap_loses_its_oldest(small, tmp_path, monkeypatch, caplog):
    def settle(file):
        if len(list(tmp_path.glob("*.context"))) >= 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(atomic, "settle", settle)
    with open_with_state(small, tmp_path) as engine:
        for seed in range(3):
            ask(engine, [user(prose(seed, 100))])
    assert not caplog.messages
    monkeypatch.undo()
    with open_with_state(small, tmp_path) as engine:
        reused = [ask(engine, [user(prose(seed, 100))]).end.cached_tokens for seed in range(3)]
    assert [count > 99 for count in reused] == [False, True, True]


def test_a_shorter_context_deletes_no_conversation(small, tmp_path):
    rules = system(prose(0, 60))
    long = [rules, user(prose(1, 400))]
    with open_with_state(small, tmp_path) as engine:
        first = ask(engine, long).end
    with open_with_state(small, tmp_path, context_length=256) as engine:
        ask(engine, [rules, user("Short")])
    with open_with_state(small, tmp_path) as engine:
        assert ask(engine, long).end.cached_tokens == first.prompt_tokens - 1
