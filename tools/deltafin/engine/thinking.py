"""A budget for thinking: once it is spent, the engine writes the markup that closes the reasoning itself."""

import numbers
from dataclasses import dataclass

from deltafin.errors import InputError
from deltafin.text.reply import ReplyParser
from deltafin.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ThinkingBudget:
    """For a reply that starts inside `think`."""

    tokenizer: Tokenizer
    tokens: int


def thinking_budget(tokenizer: Tokenizer, think_tokens: int | None, thinking: bool | None) -> ThinkingBudget | None:
    """`thinking` is the chat prompt's. None if there is no limit, or no reasoning to limit."""
    if think_tokens is None:
        return None
    if not isinstance(think_tokens, numbers.Integral) or think_tokens < 0:
        raise InputError("think_tokens must be a whole number, 0 or more.", "think_tokens")
    return ThinkingBudget(tokenizer, int(think_tokens)) if thinking else None


class ThinkingMeter:
    """Follows one reply. It depends on the tokens alone, so a journal's replay brings it to the same point."""

    def __init__(self, budget: ThinkingBudget) -> None:
        tokenizer = budget.tokenizer
        think, response = (tokenizer.encode(tag, special=False) for tag in ("think", "response"))
        self._closing = (tokenizer.close, *think, tokenizer.sep, tokenizer.open, *response, tokenizer.sep)
        self._parser = ReplyParser(tokenizer, thinking=True)
        self._left = budget.tokens
        self.forced: tuple[int, ...] = () if budget.tokens else self._closing  # the tokens that must come next

    def advance(self, token_id: int) -> None:
        self._left -= self._parser.section == "think"
        self._parser.feed([token_id])
        if self.forced[:1] == (token_id,):
            self.forced = self.forced[1:]
        else:  # a kept reply may have been written under a larger budget, so its replay can pass over what is due
            is_due = self._left <= 0 and self._parser.section == "think" and not self._parser.in_tag
            self.forced = self._closing if is_due else ()
