"""`cake chat`: a terminal chat with a running server, or with a model that it starts itself."""

import re
import sys
import time
from contextlib import ExitStack, closing, suppress
from threading import Timer
from typing import Annotated, Any

from typer import Argument, Option, secho

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import API_PORT
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.cli import options
from cake_runtime.cli.client import ChatClient, StreamEvent
from cake_runtime.cli.private_server import private_server

DEFAULT_SERVER = f"http://localhost:{API_PORT}"
MAX_INPUT_BYTES = 8 << 20

_WAIT_NOTE_SECONDS = 3
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_sampling = options.section("Sampling")
_local = options.section("Only with MODEL")


def chat(
    model: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL [-- OPTIONS OF SERVE]]",
            help=f"A model to run on this machine, instead of using a server. {options.MODEL_HELP}",
        ),
    ] = None,
    server: Annotated[
        str | None,
        Option(metavar="URL", help=f"The server to chat with. [default: {DEFAULT_SERVER}]"),
    ] = None,
    system: Annotated[
        str | None, Option("--system", "--system-prompt", help="A system prompt.")
    ] = None,
    temperature: Annotated[float | None, _sampling(options.TEMPERATURE_HELP)] = None,
    top_p: Annotated[float | None, _sampling(options.TOP_P_HELP)] = None,
    top_k: Annotated[int | None, _sampling(options.TOP_K_HELP)] = None,
    repeat_penalty: Annotated[float | None, _sampling(options.REPEAT_PENALTY_HELP)] = None,
    seed: Annotated[int | None, _sampling(options.SEED_HELP)] = None,
    max_tokens: Annotated[
        int | None, _sampling(options.MAX_TOKENS_HELP, "--max-tokens", "--sample-len", "-n", min=1)
    ] = None,
    repeat_last_n: Annotated[int | None, _local(options.REPEAT_LAST_N_HELP)] = None,
    cpu: Annotated[bool, _local(options.CPU_HELP, "--cpu")] = False,
    device: Annotated[str | None, _local(options.DEVICE_HELP)] = None,
    dtype: Annotated[str | None, _local(options.DTYPE_HELP)] = None,
    api_key: options.ApiKey = None,
    served_name: Annotated[
        str | None,
        Option("--model", metavar="NAME", help="The model to use, if the server has several."),
    ] = None,
) -> None:
    """Chat with a model in the terminal.

    Piped input is sent as one message and gets one reply.
    """
    if model and server:
        raise CakeError(
            "give a MODEL to run here, or a --server to talk to, but not both; "
            "--model NAME chooses among a server's models"
        )
    sampling = RequestDefaults(
        temperature, top_p, top_k, repeat_penalty, repeat_last_n, seed, max_tokens
    ).parameters
    with_values = {"--repeat-last-n": repeat_last_n, "--device": device, "--dtype": dtype}
    serve_flags = ["--cpu"] * cpu + [
        f"{flag}={v}" for flag, v in with_values.items() if v is not None
    ]
    if serve_flags and not model:
        raise CakeError(
            f"a running server cannot change {serve_flags[0]}; pass it to the server when it "
            "starts, or name a MODEL to run here"
        )
    name = served_name and _encodable(served_name)
    question = None if sys.stdin.isatty() else piped_message()
    with ExitStack() as cleanup:
        if model:
            client = cleanup.enter_context(private_server([*serve_flags, *model]))
        else:
            client = ChatClient(server or DEFAULT_SERVER, api_key)
        conversation = Conversation(client, system, sampling | {"model": name})
        try:
            if question:
                conversation.ask(question)
            else:
                client.check(name)
                _chat_loop(conversation)
        except CakeError as error:
            raise CakeError(printable(str(error))) from None


def printable(text: str) -> str:
    """Escapes control characters, so that model output cannot send commands to the terminal."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else ascii(found[0])[1:-1], text)


class Conversation:
    def __init__(self, client: ChatClient, system: str | None, sampling: dict[str, Any]) -> None:
        self._client = client
        self._sampling = {name: value for name, value in sampling.items() if value is not None}
        self._system_messages = [_message("system", system)] if system else []
        self.turns: list[dict[str, str]] = []

    def ask(self, question: str) -> None:
        """Streams the reply to the terminal. An interrupted reply stays in the history too."""
        user_message, reply = _message("user", question), _ReplyPrinter()
        request = {
            "messages": [*self._system_messages, *self.turns, user_message],
            **self._sampling,
        }
        try:
            with closing(self._client.complete(request)) as events:
                for event in events:
                    reply.show(event)
        finally:
            if reply.text:  # Chat templates require alternating turns.
                self.turns += [user_message, _message("assistant", reply.text)]
            reply.end()


class _ReplyPrinter:
    """Prints the reply to stdout.

    Reasoning and notes go to stderr, so that a pipe gets only the reply.
    """

    def __init__(self) -> None:
        self.text = ""
        self._thinking = self._cut_off = False
        self._arrival_times: list[float] = []
        self._tokens = 0
        self._wait_note = Timer(_WAIT_NOTE_SECONDS, _print_note, ["(waiting for the model)"])
        if sys.stderr.isatty():
            self._wait_note.start()

    def show(self, event: StreamEvent) -> None:
        self._wait_note.cancel()
        self._tokens = event.usage.completion_tokens if event.usage else self._tokens
        for choice in event.choices:
            self._cut_off |= choice.finish_reason == "length"
            if reasoning := choice.delta.reasoning_content:
                self._thinking = True
                _print_note(reasoning, nl=False)
            if content := choice.delta.content:
                self._end_thinking()
                self.text += content
                print(printable(content), end="", flush=True)
            if reasoning or content:
                self._arrival_times.append(time.monotonic())

    def end(self) -> None:
        self._wait_note.cancel()
        self._end_thinking()
        if self.text:
            print(flush=True)
        if self._cut_off:
            _print_note("(cut off at the token limit)")
        if sys.stderr.isatty() and self._tokens and len(self._arrival_times) > 1:
            rate = (self._tokens - 1) / (self._arrival_times[-1] - self._arrival_times[0])
            _print_note(f"{self._tokens} tokens, {rate:.1f} tokens/s")

    def _end_thinking(self) -> None:
        if self._thinking:
            _print_note("\n")
        self._thinking = False


def _chat_loop(conversation: Conversation) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` line editing and a history.
    _print_note("Ctrl-C stops a reply, /new starts a new conversation, and Ctrl-D exits.")
    while True:
        try:
            line = input("\n> ").strip()
            if line == "/new":
                conversation.turns.clear()
            elif line:
                conversation.ask(line)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            _print_note(" (stopped; Ctrl-D exits)")
        except UnicodeDecodeError:
            _print_note("error: that line is not UTF-8")
        except CakeError as error:
            _print_note(f"error: {error}")


def piped_message() -> str:
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise CakeError(f"the input is over the limit of {MAX_INPUT_BYTES >> 20} MiB; send less")
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n").strip()
    except UnicodeDecodeError:
        raise CakeError("the input is not UTF-8; convert it to UTF-8") from None
    if not text:
        raise CakeError("the input is empty; pipe in a message, or run this in a terminal")
    return text


def _message(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": _encodable(text)}


def _encodable(text: str) -> str:
    """JSON cannot carry the non-UTF-8 bytes that an argument or a typed line may contain."""
    return text.encode(errors="replace").decode()


def _print_note(text: str, nl: bool = True) -> None:
    secho(printable(text), err=True, dim=True, nl=nl)
