"""Teacher forcing: the engine generates the service's tokens, and their logprobs are compared.

The tokens are forced in `generate`, and not prefilled. So they take the same decode path as real
answers, and the cases share batches.
"""

from __future__ import annotations

import math
import queue
import threading
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dsv41_stream import Context, Engine
from dsv41_stream.common.types import Floats
from dsv41_stream.tools.eval.divergence import log_softmax

from .answers import Case, Position


@dataclass
class Totals:
    """Sums over token positions, and counts of cases."""

    cases: int = 0
    too_long_cases: int = 0  # that the context cannot hold
    mismatched_prompts: int = 0  # whose token count differs from the service's
    tokens: int = 0
    unknown_tokens: int = 0  # not scored: a token that the vocabulary lacks, and all after it
    nll: float = 0.0
    service_nll: float = 0.0
    top_tokens: int = 0  # positions at which the vocabulary has the service's likeliest token
    top_agreed: int = 0
    overlap: float = 0.0
    service_mass: float = 0.0  # the probability of its alternatives: the most `overlap` can be
    larger_mass: float = 0.0  # that, or the engine's probability of the same tokens if it is more

    def __add__(self, other: Totals) -> Totals:
        return Totals(**{name: value + getattr(other, name) for name, value in vars(self).items()})


class TokenIds:
    """Finds a token by its bytes. A dict of V4.1's would take 15 MB, which no plan has room for."""

    def __init__(self, engine: Engine) -> None:
        self._bytes_of = engine.token_bytes
        spellings = map(engine.token_bytes, range(engine.vocab_size))
        hashes = np.fromiter(map(zlib.crc32, spellings), np.uint32, engine.vocab_size)
        self._tokens = hashes.argsort(kind="stable").astype(np.int32)
        self._hashes = hashes[self._tokens]

    def find(self, spelling: bytes) -> int | None:
        """The lowest id with these bytes, or None."""
        wanted = np.uint32(zlib.crc32(spelling))
        start, end = self._hashes.searchsorted(wanted), self._hashes.searchsorted(wanted, "right")
        candidates: list[int] = self._tokens[start:end].tolist()
        return next((token for token in candidates if self._bytes_of(token) == spelling), None)


def score(engine: Engine, cases: Sequence[Case], progress: Callable[[int, int], object]) -> Totals:
    """Score all cases, running as many at once as the plan has contexts."""
    ids = TokenIds(engine)
    workers = min(engine.plan.contexts, len(cases))
    idle: queue.SimpleQueue[Context] = queue.SimpleQueue()
    for _ in range(workers):
        idle.put(engine.context())
    cancel = threading.Event()

    def run(case: Case) -> Totals:
        context = idle.get()
        try:
            return _score_case(engine, context, case, ids, cancel)
        finally:
            idle.put(context)

    pool = ThreadPoolExecutor(workers)
    try:
        futures = [pool.submit(run, case) for case in cases]
        progress(0, len(cases))
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            progress(done, len(cases))
    finally:
        cancel.set()
        pool.shutdown(cancel_futures=True)
    return sum((future.result() for future in futures), Totals())  # in order, to be repeatable


def _score_case(
    engine: Engine, context: Context, case: Case, ids: TokenIds, cancel: threading.Event
) -> Totals:
    response = case.response()
    positions = response.positions
    prompt = engine.encode_chat([{"role": "user", "content": case.prompt()}], think="off")
    if len(prompt) + len(positions) > engine.plan.context_length:
        return Totals(too_long_cases=1)
    forced: list[int] = []
    for position in positions:
        if (token := ids.find(position.spelling)) is None:
            break
        forced.append(token)
    counted = response.usage and response.usage.prompt_tokens
    totals = Totals(
        cases=1,
        mismatched_prompts=int(counted not in (None, len(prompt))),
        unknown_tokens=len(positions) - len(forced),
    )
    if not forced:
        return totals
    scores: dict[int, Totals] = {}  # by index, since a retried step comes here again

    def compare_and_force(generated: NDArray[np.int32], logits: Floats) -> Floats:
        index = len(generated)
        scores[index] = _compare(log_softmax(logits), forced[index], positions[index], ids)
        only = np.full_like(logits, -np.inf)
        only[forced[index]] = 0
        return only

    context.reset()
    context.feed(prompt, cancel=cancel)
    tokens = context.generate(
        max_tokens=len(forced),
        temperature=0,
        logits_processors=[compare_and_force],
        ignore_eos=True,
        cancel=cancel,
    )
    return sum((scores[index] for index, _ in enumerate(tokens)), totals)


def _compare(ours: Floats, chosen: int, position: Position, ids: TokenIds) -> Totals:
    """Score the position of the token `chosen`. `ours` is the engine's logprobs, [vocab]."""
    found = {ids.find(each.spelling): each.logprob for each in position.top_logprobs}
    theirs = {token: logprob for token, logprob in found.items() if token is not None}
    top = ids.find(max(position.top_logprobs, key=lambda each: each.logprob).spelling)
    nll = -float(ours[chosen])
    # For a token outside its alternatives, the service gives -9999.
    has_logprob = position.logprob > -9999
    service_mass = sum(map(math.exp, theirs.values()))
    our_mass = sum(math.exp(ours[token]) for token in theirs)
    return Totals(
        tokens=1,
        nll=nll,
        service_nll=-position.logprob if has_logprob else nll,
        top_tokens=int(top is not None),
        top_agreed=int(top == ours.argmax()),
        overlap=sum(math.exp(min(ours[token], logprob)) for token, logprob in theirs.items()),
        service_mass=service_mass,
        larger_mass=max(service_mass, our_mass),
    )
