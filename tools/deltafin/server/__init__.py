"""The OpenAI protocol over the engine.

A request passes `guards`, is read by `body` and checked by `parsing`, all before it costs any work. `worker` then
steps the engine on the model's thread, where `answers` turns tokens into bytes, while `keep_alive` keeps the client
waiting from the HTTP thread. `body`, `rules`, `parsing` and `answers` need no web framework, and serve batches too.
"""


def model_id(release: str = "k3") -> str:
    """The name in replies. A request may give any name."""
    return f"deltafin-kimi-{release}"
