"""What a chat reply is held to, and the constraint that holds it. llguidance is imported only once one is needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from deltafin.errors import DeltafinError
from deltafin.packages import pip_command
from deltafin.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from deltafin.text.constraint import ReplyConstraint
    from deltafin.text.grammar import Vocabulary
    from deltafin.text.schemas.compiler import Compiler


@dataclass(frozen=True)
class Schema:
    document: dict[str, Any]
    field: str  # where the request has it


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False  # its schema holds even when the model is free not to call


@dataclass(frozen=True)
class ReplyRules:
    answer: Schema | None = None
    tools: Sequence[Tool] = ()
    choice: str = "auto"  # or "none" or "required"
    parallel: bool = True
    only_these: bool = False  # the prompt declares other tools too, which must not be called
    strict_answer: bool = True  # False: what cannot be enforced of `answer` is skipped

    @property
    def fixes_the_ending(self) -> bool:
        """Whether a reply that stopped early would break them."""
        return self.answer is not None or self.choice == "required"

    @property
    def bind(self) -> bool:
        limits_calls = not self.parallel or any(tool.strict for tool in self.tools)
        return self.fixes_the_ending or self.choice == "none" or self.only_these or (bool(self.tools) and limits_calls)


class Constraints:
    """One for each model, shared between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: Vocabulary | None = None
        self._compiler: Compiler | None = None

    def for_reply(self, rules: ReplyRules, thinking: bool) -> "ReplyConstraint | None":
        """None if any reply will do. Raises InputError for a schema that cannot be enforced."""
        if not rules.bind:
            return None
        try:
            from deltafin.text.constraint import ReplyConstraint
            from deltafin.text.grammar import Vocabulary
            from deltafin.text.schemas.compiler import Compiler
        except ModuleNotFoundError:
            raise DeltafinError(
                f"A format or a forced call needs llguidance; run: {pip_command(['llguidance'])}"
            ) from None
        self._vocabulary = self._vocabulary or Vocabulary(self.tokenizer, self._vocab_size)
        self._compiler = self._compiler or Compiler()
        return ReplyConstraint(self._vocabulary, self._compiler, rules, thinking)
