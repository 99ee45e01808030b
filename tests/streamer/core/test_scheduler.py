"""The scheduler alone: it holds ids and lengths, so no model is needed."""

from array import array

from dsv41_stream.core.scheduler import Scheduler, prompt_checkpoints
from dsv41_stream.runtime.graph.batch import Phase


class Request:
    """What the scheduler reads of a request."""

    tokens_allowed = 100
    tail_start = 0
    runs_alone = False

    def __init__(self, kv_id, length, computed=0, checkpoints=()):
        self.kv_id = kv_id
        self.tokens = array("i", range(length))
        self.num_computed = computed
        self.logits_from = length - 1
        self.checkpoints = prompt_checkpoints(computed, length, checkpoints)


class Waves:
    """What the scheduler asks of the executor."""

    all_experts_fit = False

    def __init__(self, max_rows):
        self.max_wave_rows = lambda: max_rows
        self.fits_in_wave = self.is_paused = lambda _: True
        self.drop_paused_wave = lambda: None


def decoding(scheduler, count):
    requests = [Request(kv_id, 10, computed=9) for kv_id in range(count)]
    for request in requests:
        scheduler.add_decode(request)
    return requests


def kv_ids(batch):
    return [segment.kv_id for segment in batch.segments]


def test_sixteen_rows_go_to_those_that_waited_longest():
    scheduler = Scheduler(Waves(64), lookback=3)
    requests = decoding(scheduler, 20)
    requests[2].tokens_allowed = 0
    first = scheduler.schedule()
    assert kv_ids(first) == [0, 1, *range(3, 17)]
    assert list(first.segments[0].earlier_ids) == [6, 7, 8]
    scheduler.update(first, 1.0, share_done=1)
    assert kv_ids(scheduler.schedule())[:4] == [17, 18, 19, 0]


def test_spare_rows_go_to_catching_up_and_then_to_drafts():
    asked = []

    def propose(most, spare_rows, batch_size):
        asked.append((most, spare_rows, batch_size))
        return {1: [70, 71]}

    scheduler = Scheduler(Waves(64), 0, propose)
    behind, _, nearly_done, on_its_last = decoding(scheduler, 4)
    behind.num_computed = 0
    nearly_done.tokens_allowed = 3
    on_its_last.tokens_allowed = 1
    segments = scheduler.schedule().segments
    assert asked == [({1: 7, 2: 2}, 5, 4)]
    assert [list(segment.token_ids) for segment in segments] == [[*range(8)], [9, 70, 71], [9], [9]]
    assert [segment.num_draft_tokens for segment in segments] == [0, 2, 0, 0]


def test_decoding_gets_as_much_time_as_a_prompt():
    scheduler = Scheduler(Waves(4096), 0)
    decoding(scheduler, 2)
    scheduler.add_prompt(Request(9, 4000))
    spent = dict.fromkeys([Phase.PREFILL, Phase.DECODE], 0)
    for _ in range(200):
        batch = scheduler.schedule()
        seconds = 7 if batch.phase is Phase.PREFILL else 2
        spent[batch.phase] += seconds
        scheduler.update(batch, seconds, share_done=float(batch.phase is Phase.DECODE))
        assert abs(spent[Phase.PREFILL] - spent[Phase.DECODE]) <= 7


def test_a_short_prompt_passes_a_paused_wave_and_a_long_one_waits_for_its_end():
    scheduler = Scheduler(Waves(512), 0)
    first, long, short = Request(0, 2000), Request(1, 2000), Request(2, 40)
    scheduler.add_prompt(first)
    wave = scheduler.schedule()
    scheduler.update(wave, 1.0, share_done=0.5)
    scheduler.add_prompt(long)
    scheduler.add_prompt(short)
    assert scheduler.schedule() == wave
    scheduler.update(wave, 1.0, share_done=0.5)
    passing = scheduler.schedule()
    assert (kv_ids(passing), passing.can_pause) == ([2], False)
    scheduler.remove(short)
    scheduler.update(wave, 1.0, share_done=1)
    assert kv_ids(scheduler.schedule()) == [1]


def test_a_wave_runs_through_checkpoints_and_never_across_a_multiple_of_16384():
    scheduler = Scheduler(Waves(16384), 0)
    request = Request(0, 33000, computed=100, checkpoints=[50, 500, 900, 20000, 32999])
    scheduler.add_prompt(request)
    ends = []
    while request.num_computed < len(request.tokens):
        batch = scheduler.schedule()
        request.num_computed = batch.segments[0].end
        ends.append(request.num_computed)
        scheduler.update(batch, 1.0, share_done=1)
    assert ends == [16384, 32768, 33000]
    assert request.checkpoints == (500, 900, 16384, 20000, 32768, 33000)


def test_prompts_that_wait_together_share_a_wave_and_late_ones_join_it_only_at_its_start():
    scheduler = Scheduler(Waves(512), 0)
    for kv_id, length in enumerate([200, 400, 100]):
        scheduler.add_prompt(Request(kv_id, length))
    wave = scheduler.schedule()
    assert kv_ids(wave) == [0, 2]
    scheduler.update(wave, 1.0, share_done=0.05)
    scheduler.add_prompt(Request(3, 100))
    wave = scheduler.schedule()
    assert kv_ids(wave) == [0, 2, 3]
    scheduler.update(wave, 1.0, share_done=0.5)
    scheduler.add_prompt(Request(4, 101))  # too long to pass it, 16 rows at a time
    assert scheduler.schedule() is wave
