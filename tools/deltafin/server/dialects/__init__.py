"""The APIs that the server speaks. Each reads a body and encodes events, and none drives the engine."""

from deltafin.server.dialects import chat, completions, messages, responses
from deltafin.server.dialects.dialect import Dialect

DIALECTS = (chat.DIALECT, completions.DIALECT, responses.DIALECT, messages.DIALECT)


def dialect_at(path: str) -> Dialect:
    """The one that this path is or lies under. Any other path speaks as chat completions do."""
    return next((dialect for dialect in DIALECTS if f"{path}/".startswith(f"{dialect.path}/")), chat.DIALECT)
