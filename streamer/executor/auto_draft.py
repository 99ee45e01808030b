"""`draft="auto"`: use the model's pulled draft where the budget lets it pay, and else copies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from dsv41_stream.common.published import pulled_drafts
from dsv41_stream.config import EngineConfig
from dsv41_stream.distributed.peers import Peers
from dsv41_stream.distributed.planning import Share
from dsv41_stream.errors import BudgetError, DeviceError, ReadError, StreamError
from dsv41_stream.kv_cache.serialization import fingerprint
from dsv41_stream.runtime.models.base import Model

# With fewer of the experts in memory, a further row's misses cost about as much as a whole step.
LEAST_CACHED_SHARE = 0.25

Opener = Callable[[EngineConfig], Model]
Planner = Callable[[Model], list[Share]]  # for every rank, as if each had this host's memory


class DraftFailed(StreamError):
    """A start failed, with a draft that `auto` had chosen. It may work without that."""


@contextmanager
def with_auto_draft(
    model: Model,
    config: EngineConfig,
    open_model: Opener,
    plan: Planner,
    peers: Peers | None = None,
) -> Iterator[Model]:
    """Yield `model`, or the same model opened again with its pulled draft.

    Every rank must enter it, whatever its options. A draft that is passed over leaves a notice.
    """
    with ExitStack() as stack:
        drafted, own = _open_best(model, config, open_model, plan)
        if drafted:
            stack.callback(drafted.close)
        if peers and set(peers.gather(own, str)) != {own} and drafted:
            drafted.close()
            drafted = None
            notice = "The pulled draft is not used, since not every rank has it and room for it."
            model.notices = (*model.notices, notice)
        try:
            yield drafted or model
        except (BudgetError, DeviceError, ReadError) as error:
            if not drafted or config.distributed:  # ranks cannot start again
                raise
            raise DraftFailed(f"Starting again without the pulled draft. {error}") from error


def _open_best(
    model: Model, config: EngineConfig, open_model: Opener, plan: Planner
) -> tuple[Model | None, str]:
    """The model with the first pulled draft that is fit and pays, and that draft's fingerprint."""
    for path in pulled_drafts(model.revision) if config.draft == "auto" else ():
        try:
            with ExitStack() as unless_chosen:
                drafted = open_model(replace(config, draft=path))
                unless_chosen.enter_context(closing(drafted))
                assert drafted.draft
                drafted.draft.files.check_no_holes()
                digest = fingerprint(drafted.draft)  # which also reads a little of every tensor
                if _pays(drafted, model, plan):
                    unless_chosen.pop_all()
                    return drafted, digest
            reason = "It would not pay within this budget."
        except (StreamError, OSError) as error:
            reason = str(error)
        model.notices = (*model.notices, f"The draft {path} is not used. {reason}")
    return None, ""


def _pays(drafted: Model, plain: Model, plan: Planner) -> bool:
    """Whether enough experts stay in memory beside the draft, and nothing else has to give way."""
    try:
        pairs = list(zip(plan(drafted), plan(plain), strict=True))
    except BudgetError:
        return False
    return all(
        share.plan.slots >= LEAST_CACHED_SHARE * share.model.experts.count
        and share.plan.context_length >= without.plan.context_length
        and share.plan.contexts >= without.plan.contexts
        and share.plan.parts.keys() >= without.plan.parts.keys()  # such as the grammars' memory
        for share, without in pairs
    )
