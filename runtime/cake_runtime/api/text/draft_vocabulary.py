"""Checks that a draft model's token ids mean what the served model's do."""

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint
from cake_runtime.api.text.tokenizer_loader import load_tokenizer


def check_draft_vocabulary(
    model: str, checkpoint: Checkpoint, draft: str, draft_checkpoint: Checkpoint
) -> None:
    """Models of one family pad their vocabularies differently, and name other control tokens.

    Neither matters, because a wrong guess costs only time.
    """
    ours, theirs = (
        load_tokenizer(*each)[0] for each in [(model, checkpoint), (draft, draft_checkpoint)]
    )
    added = {*ours.get_added_vocab().values(), *theirs.get_added_vocab().values()}
    mine, other = (
        {id: text for text, id in tokenizer.get_vocab().items() if id not in added}
        for tokenizer in (ours, theirs)
    )
    if differing := {id for id, _ in mine.items() ^ other.items()}:
        id = min(differing)
        texts = (f"{side[id]!r:.40}" if id in side else "missing" for side in (other, mine))
        raise CakeError(
            f"the draft model {draft} has another vocabulary than {model}: {len(differing):,} "
            f"tokens differ, and token {id} is {' there but '.join(texts)} here; choose a smaller "
            "model of the same family",
            "InvalidDraft",
        )
