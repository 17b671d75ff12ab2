"""One recorded reply with everything in it, cut at every token, as OpenAI's SDK reads it."""

import json

from openai.types.chat import ChatCompletion, ChatCompletionChunk

from dialectkit import turn_ids, written
from serving import CHAT, joined_parts, parts, user

REASONING, CONTENT = "Zwei Städte: 東京 🌧️", "少々お待ちください\u2028🪐"
CALLS = [("get_weather", '{"city": "東京", "days": [1, 2]}'), ("get_time", "{}")]


def test_at_every_cut_the_joined_stream_is_the_whole_reply_and_no_markup_leaks():
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    turn = {"role": "assistant", "reasoning_content": REASONING, "content": CONTENT, "tool_calls": calls}
    ids = turn_ids(turn)
    request = {"messages": user("Go.")}
    for cut in range(len(ids) + 1):
        recording = (ids[:cut], "stop" if cut == len(ids) else "length")
        whole = parts(ChatCompletion.model_validate_json(written(CHAT, request, *recording)).choices[0])
        *lines, done = filter(None, written(CHAT, request | {"stream": True}, *recording).splitlines())
        chunks = [ChatCompletionChunk.model_validate(json.loads(line.removeprefix("data: "))) for line in lines]
        assert joined_parts(chunks) == whole and done == "data: [DONE]"
        assert REASONING.startswith(whole[0].removesuffix("\ufffd"))
        assert CONTENT.startswith(whole[1].removesuffix("\ufffd"))
        assert whole[2] == CALLS[: len(whole[2])]
    assert whole == (REASONING, CONTENT, CALLS, "tool_calls")
