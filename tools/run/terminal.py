"""The chat on a terminal, and its commands."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from prompt_toolkit.completion import Completer, PathCompleter, WordCompleter

from dsv41_stream import Engine, InputError, PromptTooLong, Stats, StreamError
from dsv41_stream.common.efforts import EFFORTS
from dsv41_stream.common.sizes import format_size
from dsv41_stream.common.text_files import file_chunks
from dsv41_stream.tools.common.tokenizing import read_prompt, tokenized

from .answering import AnswerOptions, answer, stats_line, stats_since
from .conversation import Conversation, Turn
from .display import say
from .images import read_image
from .line_editor import COMMAND, open_session
from .remote import AnyEngine, AnyImage

TEMPLATE_TOKENS = 12  # about the most that a chat template adds to a turn
ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit", "/clear": "/reset"}
KEYS = (
    "Enter sends, and Alt-Enter starts a new line. Up and Ctrl-R find what you typed before, and "
    "Tab completes commands and paths. Ctrl-C stops an answer. To send text that looks like a "
    "command, start it with a space."
)


class Command(NamedTuple):
    """A slash command."""

    run: Callable[..., None]
    help: str
    argument: str = ""  # its name in `/help`, in brackets if it may be left out
    completer: Completer | None = None


class TerminalChat:
    """The interactive chat: reads a line, and runs it as a command or sends it to the model."""

    def __init__(
        self, engine: AnyEngine, options: AnswerOptions, conversation: Conversation
    ) -> None:
        self._engine = engine
        self._options = options
        self._conversation = conversation
        self._attached = ""  # files that go ahead of the next message
        self._images: list[AnyImage] = []  # likewise
        self._unsent = ""  # a message that did not fit in the context
        paths = PathCompleter(expanduser=True)
        levels = WordCompleter(list(EFFORTS), ignore_case=True)
        self._commands = {
            "/read": Command(self._read, "Add a text file to your next message", "FILE", paths),
            "/image": Command(self._image, "Add an image to your next message", "FILE", paths),
            "/think": Command(
                self._think, "Set reasoning: off, low, high or max", "[LEVEL]", levels
            ),
            "/system": Command(
                self._system, "Show or set the system prompt; off removes it", "[TEXT]"
            ),
            "/retry": Command(self._retry, "Answer your last message again"),
            "/undo": Command(self._undo, "Take back your last message and its answer"),
            "/save": Command(self._save, "Write the conversation as JSON", "FILE", paths),
            "/load": Command(self._load, "Continue a saved conversation", "FILE", paths),
            "/trim": Command(self._trim, "Hide the oldest turns from the model, to make room"),
            "/reset": Command(self._reset, "Start a new conversation"),
            "/stats": Command(self._stats, "Show the context's use, speed and memory"),
            "/help": Command(self._help, "Show this"),
            "/exit": Command(self._exit, "Leave, as Ctrl-D does"),
        }

    def run(self, image_paths: Sequence[str] = ()) -> None:
        for path in image_paths:
            self._image(path)
        session = open_session({name: entry.completer for name, entry in self._commands.items()})
        say("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.\n")
        while True:
            try:
                self._handle(session.prompt())
            except EOFError:
                return
            except KeyboardInterrupt:
                say("Ctrl-D or /exit leaves.")
            except StreamError as error:
                say(str(error))
            say("")

    def _handle(self, text: str) -> None:
        if typed := COMMAND.fullmatch(text):
            self._run_command(typed["name"].lower(), typed["argument"] or "")
        elif text.strip():
            self._send(text)

    def _run_command(self, name: str, argument: str) -> None:
        command = self._commands.get(ALIASES.get(name, name))
        if command is None:
            raise InputError(
                f"There is no command {name}: /help lists them. To send it as text, start it with "
                "a space."
            )
        if command.argument == "FILE":
            if not argument:
                raise InputError(f"Name a file: {name} FILE")
            command.run(_typed_path(argument))
        elif command.argument:
            command.run(argument)
        elif argument:
            raise InputError(f"{name} takes nothing after it.")
        else:
            command.run()

    def _send(self, text: str) -> None:
        conversation = self._conversation
        question = read_prompt(self._engine, [self._attached, text], "The message")
        files = tuple(image.data for image in self._images)
        try:
            result = answer(self._engine, self._options, conversation.messages_for(question, files))
        except PromptTooLong:
            if self._options.raw or not conversation.visible:
                raise
            self._unsent = text
            say(
                "The context is full, so your message was not sent. /trim hides the oldest turns "
                "from the model and sends it. /save FILE writes every turn, hidden or not."
            )
            return
        self._unsent = ""
        if result.is_stopped_unseen:
            return  # as if it had not been sent
        self._attached = ""
        self._images = []
        conversation.turns.append(Turn(question, result.text, result.reasoning, files))
        if result.filled_the_context(self._engine) and not self._options.raw:
            say("To go on here, /trim hides the oldest turns from the model.")

    def _retry(self) -> None:
        """The old answer stays unless a new one begins."""
        conversation = self._conversation
        if not conversation.visible:
            raise InputError("There is no answer to retry. Send a message first.")
        turn = conversation.turns.pop()
        try:
            messages = conversation.messages_for(turn.question, turn.images)
            result = answer(self._engine, self._options, messages)
            if not result.is_stopped_unseen:
                turn = turn._replace(answer=result.text, reasoning=result.reasoning)
        finally:
            conversation.turns.append(turn)

    def _undo(self) -> None:
        conversation = self._conversation
        if not conversation.turns:
            raise InputError("There is no message to take back.")
        conversation.turns.pop()
        conversation.hidden = min(conversation.hidden, len(conversation.turns))
        self._unsent = ""
        say(f"Took back the last turn, which leaves {_turns(len(conversation.turns))}.")

    def _system(self, text: str) -> None:
        if self._options.raw:
            raise InputError("--raw uses no chat template, so it has no system prompt.")
        if text.lower() in ("off", "none", "clear", '""'):
            self._conversation.system = None
        elif text:
            self._conversation.system = read_prompt(self._engine, [text], "The system prompt")
        system = self._conversation.system
        say(f"The system prompt is: {system}" if system else "There is no system prompt.")

    def _read(self, path: str) -> None:
        chunks = itertools.chain([self._attached, f"{path}:\n\n"], file_chunks(path))
        name = f"{path}, with the files before it," if self._attached else path
        self._attached = read_prompt(self._engine, chunks, name).rstrip("\n") + "\n\n"
        say(f"Your next message starts with {path}: {self._count(self._attached):,} tokens so far.")

    def _image(self, path: str) -> None:
        if self._options.raw:
            raise InputError("--raw uses no chat template, so it has no place for an image.")
        earlier = [image for turn in self._conversation.turns for image in self._images_of(turn)]
        image = read_image(self._engine, path, beside=[*earlier, *self._images])
        positions = sum(map(len, [*self._images, image]))
        if positions + TEMPLATE_TOKENS >= self._room(self._conversation):
            raise InputError(f"{path} does not fit in the context. Raise --context-length.")
        self._images.append(image)
        say(f"Your next message starts with {path}, which takes {len(image):,} tokens.")

    def _images_of(self, turn: Turn) -> list[AnyImage]:
        return [self._engine.encode_image(data) for data in turn.images]

    def _think(self, level: str) -> None:
        level = level.lower()
        if level and level not in EFFORTS:
            raise InputError("Use /think off, low, high, xhigh or max.")
        self._options.think = level or self._options.think
        if self._options.think is None and not isinstance(self._engine, Engine):
            say("Reasoning is left to the server.")
        else:
            effort = EFFORTS[self._options.think or "high"] or "off"
            say(f"Reasoning is {effort}, for a model that has it.")

    def _save(self, path: str) -> None:
        self._conversation.save(path)
        say(f"Saved {_turns(len(self._conversation.turns))} in {path}.")

    def _load(self, path: str) -> None:
        limits = self._engine.image_limits
        loaded = Conversation.load(path, limits.total_bytes if limits else 0)
        if loaded.system:
            read_prompt(self._engine, [loaded.system], f"The system prompt in {path}")
        loaded.show_only(loaded.turns_within(self._room(loaded), self._count_turn))
        self._conversation = loaded
        self._unsent = ""
        say(f"Loaded {_turns(len(loaded.turns))}. {self._visibility()}".strip())

    def _trim(self) -> None:
        """Hide old turns until half of the context is free, since each trim costs a new prefill."""
        conversation = self._conversation
        if not conversation.visible:
            raise InputError("The model sees no turn, so there is nothing to trim.")
        room = self._room(conversation) - self._count(self._attached + self._unsent)
        room -= sum(map(len, self._images))
        fitting = conversation.turns_within(room // 2, self._count_turn)
        conversation.show_only(min(fitting, len(conversation.visible) - 1))
        say(self._visibility())
        if self._unsent:
            self._send(self._unsent)

    def _reset(self) -> None:
        self._conversation = Conversation(self._conversation.system)
        self._attached = ""
        self._images = []
        self._unsent = ""
        say("This is a new conversation.")

    def _stats(self) -> None:
        engine = self._engine
        conversation = self._conversation
        stats = stats_since(Stats(), engine)
        if isinstance(engine, Engine):
            place = (
                f"Backend {engine.plan.backend}, with room for {engine.plan.slots:,} experts in a "
                f"budget of {format_size(engine.plan.budget_bytes)}."
            )
        else:
            place = f"The model is {engine.name}, at {engine.url}."
        say(
            f"{_turns(len(conversation.turns))}, in {self._used():,} of the context's "
            f"{engine.plan.context_length:,} tokens. {self._visibility()}\n{place}\n"
            f"Since the start, {stats['prefill_tokens']:,} tokens were prefilled and "
            f"{stats['decode_tokens']:,} generated.\n{stats_line(stats)}"
        )

    def _used(self) -> int:
        """The length of the next prompt in tokens, with the chat template, before any typing."""
        if self._options.raw:  # each prompt stands alone
            return len(self._engine.prefix) + self._count(self._attached)
        files = [image.data for image in self._images]
        messages = self._conversation.messages_for(self._attached, files)
        return self._engine.count_tokens(messages, think=self._options.think)

    def _help(self) -> None:
        for name, command in self._commands.items():
            usage = f"{name} {command.argument}"
            say(f"{usage:<16}{command.help}")
        say(f"\n{KEYS}")

    def _exit(self) -> None:
        raise EOFError

    def _visibility(self) -> str:
        conversation = self._conversation
        if not conversation.hidden:
            return ""
        return f"Hidden from the model: {_turns(conversation.hidden)}, which /save still writes."

    def _room(self, conversation: Conversation) -> int:
        """The tokens of context that are left after the system prompt."""
        return self._engine.plan.context_length - self._count(conversation.system or "")

    def _count_turn(self, turn: Turn) -> int:
        text = self._count(turn.question) + self._count(turn.answer) + TEMPLATE_TOKENS
        return text + sum(map(len, self._images_of(turn)))

    def _count(self, text: str) -> int:
        return sum(len(ids) for _, ids in tokenized(self._engine, [text]))


def _turns(count: int) -> str:
    return "1 turn" if count == 1 else f"{count:,} turns"


def _typed_path(argument: str) -> str:
    """The path that was typed. Quotes are optional: a file dragged onto a terminal has them."""
    if os.path.exists(os.path.expanduser(argument)):
        return argument
    try:
        words = shlex.split(argument)
    except ValueError:
        return argument
    return words[0] if len(words) == 1 else argument
