"""The OpenAI protocol over the engine.

A request passes `guards`, is parsed by `body` and checked by `orders`, all before it costs any work. `worker` then
runs its `answers` on the model's thread, while `delivery` keeps the client waiting from the HTTP thread.
"""

MODEL_ID = "deltafin-kimi-k3"
