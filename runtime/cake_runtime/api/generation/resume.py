"""What a master needs, beside the request, to go on with replies that another master began.

Any client may send it. It grants only what a prompt of tokens at /v1/completions does.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from cake_runtime.api.errors import CannotResume
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.generation.request import MAX_CHOICES

Fingerprint = dict[str, str]

_ADAPTER = "adapter "


class ChoiceProgress(msgspec.Struct, omit_defaults=True):
    tokens: str = ""
    """The reply's tokens, separated by spaces, so that a long reply is one JSON value."""
    characters: int = 0
    """The length of all the output that those tokens gave, which their replay must give again."""
    begun: bool = False
    """Whether the reply has had an update, which follows the prompt's log-probabilities."""
    finished: bool = False

    def token_ids(self, room: int, vocab_size: int) -> list[int]:
        """`room` is how many tokens the reply may have."""
        words = self.tokens.split(maxsplit=room)
        if words and len(words) >= room:
            raise CannotResume("the new master's context has no room for more of it")
        try:
            tokens = list(map(int, words))
        except ValueError:
            tokens = [-1]
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
            raise CannotResume(f"its tokens are not all from 0 to {vocab_size - 1}")
        return tokens


class Resume(msgspec.Struct, omit_defaults=True):
    seed: int | None = None
    """The seed, unless the request or the server's defaults have one."""
    fingerprint: Fingerprint = {}
    """That of the master which began the replies."""
    defaults: RequestDefaults | None = None
    """That master's too, since this one may have other flags. A request could override each."""
    choices: Annotated[list[ChoiceProgress], msgspec.Meta(max_length=MAX_CHOICES)] = []

    def check(self, fingerprint: Fingerprint, model: str = "") -> None:
        old, new = for_model(self.fingerprint, model), for_model(fingerprint, model)
        if old and old != new:
            raise CannotResume(difference(old, new))

    def progress(self, count: int) -> Sequence[ChoiceProgress]:
        choices = self.choices or [ChoiceProgress()] * count
        if len(choices) != count or all(choice.finished for choice in choices):
            raise CannotResume(f"it needs the progress of {count} choices, one of them unfinished")
        return choices


def for_model(fingerprint: Fingerprint, model: str) -> Fingerprint:
    """Leaves out the adapters that a request for `model` does not use."""
    return {
        name: value
        for name, value in fingerprint.items()
        if not name.startswith(_ADAPTER) or name == _ADAPTER + model
    }


def difference(old: Fingerprint, new: Fingerprint) -> str:
    names = sorted({name for name, _ in old.items() ^ new.items()}) if new else ["release"]
    return f"the new master differs in its {' and '.join(names)[:200]}"
