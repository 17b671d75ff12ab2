"""OpenAI's and Anthropic's APIs over the engine, and the chat `page`.

A request passes `guards`, and one of the `dialects` reads it, all before it costs any work. `worker` then steps the
engine on the model's thread, where `answers` turns tokens into `events`. On the HTTP thread the dialect encodes those,
while `keep_alive` keeps the client waiting. The dialects and `answers` need no web framework, and serve batches too.
`kept` stores the Responses API's answers, and has those written that no client waits for.
"""


def model_id(release: str = "k3") -> str:
    """The name in replies. A request may give any name."""
    return f"deltafin-kimi-{release}"
