"""One recorded reply with everything in it, cut at every token, as OpenAI's SDK reads it."""

import json

from openai.types.chat import ChatCompletion, ChatCompletionChunk

from deltafin.engine.request import Request, Token
from deltafin.server.answers import Answer
from deltafin.server.parsing import ParsedRequest
from deltafin.text.chat import render_chat
from serving import joined_parts, parts, user
from textkit import mini_tokenizer

REASONING, CONTENT = "Zwei Städte: 東京 🌧️", "少々お待ちください\u2028🪐"
CALLS = [("get_weather", '{"city": "東京", "days": [1, 2]}'), ("get_time", "{}")]


def written(ids, finish_reason, stream):
    """What the server would send if the engine gave these tokens."""
    answer, sent = Answer(ParsedRequest([Request([1])], True, (), stream, include_usage=False), mini_tokenizer()), []
    answer.send = sent.append
    (sequence,) = answer.sequences
    for token_id in ids:
        sequence.listener.on_token(Token(token_id))
    sequence.finish_reason = finish_reason
    sequence.listener.on_end(sequence)
    return b"".join([*sent, answer.ending()]).decode()


def test_at_every_cut_the_joined_stream_is_the_whole_reply_and_no_markup_leaks():
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    turn = {"role": "assistant", "reasoning_content": REASONING, "content": CONTENT, "tool_calls": calls}
    prompt = render_chat(mini_tokenizer(), {"messages": user("Go.")}).ids
    ids = render_chat(mini_tokenizer(), {"messages": [*user("Go."), turn]}, False).ids[len(prompt) :]
    for cut in range(len(ids) + 1):
        recording = (ids[:cut], "stop" if cut == len(ids) else "length")
        whole = parts(ChatCompletion.model_validate_json(written(*recording, stream=False)).choices[0])
        *lines, done = filter(None, written(*recording, stream=True).splitlines())
        chunks = [ChatCompletionChunk.model_validate(json.loads(line.removeprefix("data: "))) for line in lines]
        assert joined_parts(chunks) == whole and done == "data: [DONE]"
        assert REASONING.startswith(whole[0].removesuffix("\ufffd"))
        assert CONTENT.startswith(whole[1].removesuffix("\ufffd"))
        assert whole[2] == CALLS[: len(whole[2])]
    assert whole == (REASONING, CONTENT, CALLS, "tool_calls")
