"""The real server on the toy, with replies that a test has written, for clients whose prompts the toy cannot follow.

Only the choice of tokens is scripted. Prompts, saved state, usage and the dialects are all real.
"""

import json
import sys

import numpy as np

import support
from deltafin.commands import main
from deltafin.protocol.chat import read_chat
from deltafin.protocol.parsing import RequestParser
from deltafin.text.chat import render_chat
from serving import Server


def scripted_server(folder, turns, *arguments):
    """`turns` are OpenAI assistant messages. A conversation that holds n of the assistant's turns gets `turns[n]`."""
    (folder / "script.json").write_text(json.dumps(turns))
    program = [sys.executable, __file__, str(folder / "script.json")]
    return Server(folder, "--demo", *arguments, env={"PYTHONPATH": str(support.TOOLS)}, program=program)


class Script:
    """A constraint that allows one reply."""

    def __init__(self, ids, vocab_size):
        self.key, self._ids, self._vocab_size, self._place = str(ids), ids, vocab_size, 0

    def allowed(self):
        return np.arange(self._vocab_size) == self._ids[self._place]

    def advance(self, token_id):
        self._place += 1

    def fresh(self):
        return Script(self._ids, self._vocab_size)


def reply_ids(tokenizer, turn, thinking):
    request = {"messages": [{"role": "user"}], "reasoning_effort": "max" if thinking else "none"}
    prompt = render_chat(tokenizer, read_chat(request)).ids
    request["messages"].append({"role": "assistant", **turn})
    return render_chat(tokenizer, read_chat(request), add_generation_prompt=False).ids[len(prompt) :]


def serve(turns):
    unscripted = RequestParser.chat

    def scripted(parser, request, conversation, *arguments, **named):
        parsed = unscripted(parser, request, conversation, *arguments, **named)
        print(f"The effort is {conversation.thinking.told(parser.default_effort)}.", file=sys.stderr)
        spoken = sum(message.role == "assistant" for message in conversation.messages)
        script = Script(reply_ids(parser.tokenizer, turns[spoken], parsed.thinking), parser.config.vocab_size)
        return parsed.with_options(constraint=script)

    RequestParser.chat = scripted
    main("serve")


if __name__ == "__main__":
    with open(sys.argv.pop(1)) as file:
        serve(json.load(file))
