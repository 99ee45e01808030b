"""The commands that wait for one worker, and which of them may go next.

Every worker takes a context's commands in the order in which rank 0 sent them. So all keep the
same lengths and checkpoints, however far one is ahead of another.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dsv41_stream.distributed.messages import Command, Commit, Copy, Free, Run, Truncate

from .worker import InFlight


class CommandQueue:
    """`flights` are the rank's batches, by id. `is_last` is true for the pipeline's last stage."""

    def __init__(self, flights: Mapping[int, InFlight], is_last: bool) -> None:
        self.commands: list[Command] = []
        self._flights = flights
        self._is_last = is_last

    def add(self, command: Command) -> None:
        """Also marks as skipped any earlier run whose result the command throws away."""
        drops = isinstance(command, Commit) and all(each is None for each in command.lengths)
        if drops or isinstance(command, Truncate | Free):
            for earlier in self.commands:
                if isinstance(earlier, Run) and earlier.kv_ids == command.kv_ids:
                    earlier.skipped |= not drops or earlier.id == command.id
        self.commands.append(command)

    def next(self, wave: bool) -> Command | None:
        """Return the first prefill wave that may run, or else the first of all other commands."""
        is_alone = len(self.commands) == 1  # always, in a decode step on one machine
        for command in self.commands if is_alone else self._unblocked():
            if not isinstance(command, Run) or command.skipped:
                if not wave:
                    return command
                continue
            flight = self._flights[command.id]
            if flight.batch.can_pause == wave and (flight.is_awaited or not self._is_last):
                return command
        return None

    def _unblocked(self) -> Iterator[Command]:
        """Yield the commands that wait for no earlier one. Waves keep their order, too.

        A copy may pass its source's runs, which change nothing until they are committed.
        """
        running: set[int] = set()
        changing: set[int] = set()
        has_wave = False
        for command in self.commands:
            kv_ids = command.kv_ids
            is_free = changing.isdisjoint(kv_ids)
            is_free = is_free and (isinstance(command, Copy) or running.isdisjoint(kv_ids))
            if isinstance(command, Run):
                running.update(kv_ids)
                if self._flights[command.id].batch.can_pause:
                    is_free = is_free and not has_wave
                    has_wave = True
            else:
                changing.update(kv_ids)
            if is_free:
                yield command
