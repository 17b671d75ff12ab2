"""`/v1/responses`: a body as a conversation. `responses_output` writes the reply, and `server/kept/` keeps it."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from deltafin.console import warn_once
from deltafin.errors import InputError
from deltafin.protocol import dialect, options
from deltafin.protocol.body import Document, Fields
from deltafin.protocol.completions import chat_logprob
from deltafin.protocol.errors import ApiError, openai_error
from deltafin.protocol.events import Encoder, Event, Finished, Started, Wrote, server_sent
from deltafin.protocol.parsing import ParsedRequest, RequestParser
from deltafin.protocol.responses_output import REASONING_PREFIX, KeptAnswer, KeptPiece, ResponseWriter
from deltafin.protocol.responses_tools import Toolbox
from deltafin.text.conversation import EFFORTS, Conversation, Message, Part, Text, Unreadable
from deltafin.text.tokenizer import Tokenizer

_ENCRYPTED = "gAAAAA"  # how OpenAI's ciphertexts start; what K3 wrote for another agent is plain text in that field
_KEPT_ELSEWHERE = {
    "conversation": "use `previous_response_id`, or send the whole conversation as `input`",
    "prompt": "send its text as `instructions` or `input`",
}


def parse(parser: RequestParser, body: Fields, earlier: Sequence[Document] | None = None) -> ParsedRequest:
    """`earlier` has the items that `previous_response_id` stands for. It is None where no answers are kept."""
    body.skip("stream_options", "max_tool_calls", "prompt_cache_options")  # max_tool_calls limits only hosted tools
    body.document("metadata")
    if body.choice("truncation", ["auto", "disabled"]) == "auto":
        warn_once("`truncation` is auto, but a prompt is never cut: one that is too long is refused.")
    if body.flag("background") and not body.flag("store", default=True):
        raise InputError("An answer in the `background` has to be kept; leave out `store`, or set it to true.", "store")
    body.switch("store")
    request = options.request(parser, body, _top_logprobs(body))
    parsed = parser.chat(request, read_conversation(body, earlier), "input")
    items = [item.values for item in read_input(body)]
    if earlier is None:  # a batch holds every row's body, so keep only what the answer repeats
        with_tools = [item for item in items if item.get("type") == "additional_tools"]
        changes: Document = {"input": with_tools, "store": False, "background": False}
    else:
        changes = {"input": [*earlier, *items]}
    if effort := parsed.default_effort:  # a kept answer goes on from this body, whatever the default is by then
        reasoning = body.get("reasoning")
        is_switch = isinstance(reasoning, bool)
        changes |= {"reasoning_effort": effort} if is_switch else {"reasoning": (reasoning or {}) | {"effort": effort}}
    encoder = partial(ResponseEncoder, tokenizer=parser.tokenizer)
    return replace(parsed, make_encoder=encoder, body=body.values | changes)


def read_conversation(body: Fields, earlier: Sequence[Document] | None = None) -> Conversation:
    for name, fix in _KEPT_ELSEWHERE.items():
        if body.get(name) is not None:
            raise InputError(f"`{name}` names something that only OpenAI keeps; {fix}.", name)
    if body.text("previous_response_id") and earlier is None:
        problem = "`previous_response_id` works only in the server"
        raise InputError(f"{problem}; send the whole conversation as `input`.", "previous_response_id")
    toolbox, instructions = Toolbox(body), body.text("instructions")
    messages = [Message("system", "instructions", [Text(instructions)])] if instructions else []
    items = [*(Fields(item, "previous_response_id") for item in earlier or ()), *read_input(body)]
    said = list(filter(None, (_message(item, toolbox) for item in items)))
    if items and _cannot_be_left_out(items[-1], said):
        items[-1].refuse("type", "message, reasoning, function_call or function_call_output")
    if not (messages or said):
        body.refuse("input", "a string, or a list with at least one message")
    effort, json_format = None, dialect.read_format(body.child("text").child("format"))
    for update in (item for item in items if item.get("type") == "configuration_update"):
        effort = update.child("reasoning").choice("effort", EFFORTS) or effort
        if (wanted := update.child("text").child("format")).values:
            json_format = dialect.read_format(wanted)
        if update.get("tools"):
            warn_once("the `tools` of a configuration_update are left out; change the request's own.")
    if isinstance(body.get("reasoning"), dict):
        body.child("reasoning").skip("summary", "generate_summary")  # the reasoning comes whole
    messages += [*options.verbosity(body.child("text")), *said]
    choice = dialect.read_tool_choice(body, toolbox.chosen_tools)
    return Conversation(messages, toolbox.tools, options.thinking(body, effort), choice, json_format)


def _cannot_be_left_out(last: Fields, said: list[Message]) -> bool:
    """Whether the input ends in an item that was not read, though it is the question itself."""
    if last.get("type") in ("reasoning", "configuration_update") or (said and said[-1].field == last.field):
        return False
    return not said or last.get("type") == "compaction_trigger" or bool(last.get("content") or last.get("text"))


def read_input(body: Fields) -> list[Fields]:
    given = body.get("input")
    if isinstance(given, str):
        return [Fields({"role": "user", "content": given}, "input")]
    items = body.children("input") if isinstance(given, list | None) else body.refuse("input", "a string or a list")
    for item in items:
        if item.get("type") == "tool_search_output":  # the tools that were found can be called from here on
            item.values = item.values | {"type": "additional_tools", "role": "developer"}
    return items


def _message(item: Fields, toolbox: Toolbox) -> Message | None:
    """The conversation joins the items of one turn."""
    match item.text("type") or "message":
        case "message":
            role = dialect.ROLES[item.required_choice("role", dialect.ROLES)]
            parts = dialect.read_images(item) + dialect.read_parts(item)
            dialect.check_content(item, may_be_empty=role == "assistant")
            return Message(role, item.field, parts)
        case "agent_message":
            parts = [_agents_part(part) for part in item.children("content")]
            return Message("user", item.field, parts, item.text("author") or "")
        case "compaction" | "compaction_summary" | "context_compaction":
            summary = Unreadable("a summary of earlier turns", "only its provider can read it", item.field)
            return Message("user", item.field, [summary.as_note(from_tool=False)])
        case "reasoning":
            return Message("assistant", item.field, reasoning=text) if (text := _reasoning(item)) else None
        case "function_call" | "custom_tool_call":
            return Message("assistant", item.field, calls=[toolbox.read_call(item)])
        case "function_call_output" | "custom_tool_call_output":
            name, call_id = item.text("name") or "", item.text("call_id") or ""
            dialect.check_content(item, "output", may_be_empty=True)
            parts = dialect.read_parts(item, "output", from_tool=True)
            return Message("tool", item.field, parts, name, call_id=call_id)
        case "additional_tools":
            return Message("system", item.field, tools=more) if (more := toolbox.declare(item)) else None
        case "item_reference":
            raise InputError(f"`{item.field}` refers to an item that is not kept; send the item itself.", item.field)
        case kind if kind != "configuration_update":
            dialect.leave_out(item)
    return None


def _agents_part(part: Fields) -> Part:
    """Of a message from another agent, which the client cannot correct, so an unreadable part becomes a note."""
    if (text := part.text("encrypted_content")) and not text.startswith(_ENCRYPTED):
        return Text(text)
    read = dialect.read_part(part)
    return read.as_note(from_tool=False) if isinstance(read, Unreadable) else read


def _reasoning(item: Fields) -> str:
    """Clients differ in which of these they send back."""
    whole, summary = ([part.required_text("text") for part in item.children(name)] for name in ("content", "summary"))
    decoded = "".join(whole) or dialect.decode_reasoning(REASONING_PREFIX, item.text("encrypted_content") or "")
    return decoded or "\n\n".join(summary)


def _top_logprobs(body: Fields) -> int | None:
    top, include = body.integer("top_logprobs", 0, options.MAX_TOP_LOGPROBS), body.get("include")
    if include is not None and not (isinstance(include, list) and all(isinstance(name, str) for name in include)):
        body.refuse("include", "a list of strings")
    return (top or 0) if top or "message.output_text.logprobs" in (include or ()) else None


def new_answer(parsed: ParsedRequest) -> KeptAnswer:
    return KeptAnswer(parsed.id, parsed.model, "", secrets.randbits(31), int(time.time()), parsed.prompt_tokens)


def failed_stream(model: str, error: InputError) -> bytes:
    """A whole stream for a prompt beyond the context. Codex compacts after this, but never after a 400."""
    answer = KeptAnswer(f"resp_{secrets.token_hex(16)}", model, "", 0, int(time.time()), 0)
    writer = ResponseWriter({"store": False}, answer)
    events = writer.opening() + writer.closing(replace(answer, status="failed", error=str(error)))
    events[-1]["response"]["error"]["code"] = error.code
    return b"".join(map(server_sent, events))


def piece_of(event: Wrote, tokenizer: Tokenizer) -> KeptPiece:
    delta, token = event.delta, event.delta.token.id if event.delta.token else None
    return KeptPiece(token, delta.reasoning, delta.content, tuple(delta.calls), chat_logprob(tokenizer, delta.token))


def status_of(finished: Finished) -> str:
    return "incomplete" if finished.reason == "length" else "completed"


class ResponseEncoder(Encoder):
    """For an answer that its client waits for."""

    def __init__(self, parsed: ParsedRequest, tokenizer: Tokenizer) -> None:
        self.answer = new_answer(parsed)
        self.writer = ResponseWriter(parsed.body, self.answer)
        self._tokenizer = tokenizer
        self._last: Document = {}

    def take(self, event: Event) -> list[Document]:
        events = self.writer.opening()
        if isinstance(event, Started):
            self.answer = replace(self.answer, cached_tokens=event.cached_tokens)
        elif isinstance(event, Wrote):
            self.answer = replace(self.answer, tokens=self.answer.tokens + bool(event.delta.token))
            events += self.writer.feed([piece_of(event, self._tokenizer)])
        else:
            ended = replace(self.answer, status=status_of(event), ended_at=int(time.time()))
            events += self.writer.closing(replace(ended, reasoning_tokens=event.usage.reasoning))
            self._last = events[-1]["response"]
        return events

    def whole(self) -> Document:
        return self._last

    def keep_alive(self) -> list[Document]:
        return self.writer.opening() or [self.writer.keep_alive()]

    def failure(self, error: ApiError) -> list[Document]:
        return self.writer.opening() + self.writer.closing(replace(self.answer, status="failed", error=str(error)))


DIALECT = dialect.Dialect("/v1/responses", "resp_", parse, openai_error)
