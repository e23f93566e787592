"""N-gram speculative decoding (prompt lookup): proposes draft tokens without a draft model.

It finds an earlier occurrence of the request's last few tokens, and proposes what followed it.
"""

from collections.abc import Sequence

from cake_runtime.master.guesses import NGRAMS


class NgramProposer:
    def __init__(self) -> None:
        self._text = ""
        """The request's tokens, one character each, so that `str.rfind` does the search in C."""

    def match(self, tokens: Sequence[int], guesses: Sequence[int], most: int) -> tuple[int, str]:
        """The length of the longest n-gram that ends `tokens + guesses` and has occurred before,
        and up to `most` tokens that followed it, as characters.

        `tokens` must begin with those of the previous call.
        """
        self._text += _text(tokens[len(self._text) :])
        text, length, end = self._text + _text(guesses), 0, -1
        for source in NGRAMS:
            # A longer n-gram cannot end later than a shorter one does.
            if (found := text.rfind(text[-int(source.least) :], 0, end)) < 0:
                break
            length = int(source.least)
            end = found + length
        return length, text[end : end + most] if length else ""


def _text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
