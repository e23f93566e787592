"""The tokens of fill-in-the-middle prompts, as each model family spells them."""

from collections.abc import Mapping
from dataclasses import dataclass

_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Gemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("[PREFIX]", "[SUFFIX]"),  # Mistral
)
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "▁<EOT>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<fim-pad>",
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
    "<filename>",
    "<|filename|>",
    "<|repo_name|>",
    "<repo_name>",
    "<reponame>",
    "<|reponame|>",
)


@dataclass(frozen=True)
class InfillFormat:
    markers: tuple[int, ...]
    """The tokens before the prefix, the suffix and, if the format has one, the middle."""
    ends: Mapping[str, int]
    """The tokens that end the middle, which include the markers."""

    @classmethod
    def of(cls, vocabulary: Mapping[str, int]) -> "InfillFormat | None":
        for spelling in _SPELLINGS:
            if all(token in vocabulary for token in spelling):
                ends = {end: vocabulary[end] for end in (*spelling, *_ENDS) if end in vocabulary}
                return cls(tuple(vocabulary[token] for token in spelling), ends)
        return None

    def prompt(self, prefix: list[int], suffix: list[int]) -> list[int]:
        before_prefix, before_suffix, *before_middle = self.markers
        if not before_middle:  # The reply goes on from the prefix.
            return [before_suffix, *suffix, before_prefix, *prefix]
        return [before_prefix, *prefix, before_suffix, *suffix, *before_middle]
