"""A fake model with a real tokenizer.

It generates a given script, if the grammar masks allow it.
"""

from msgspec.structs import replace
from transformers import AutoTokenizer

from cake_planner.model.checkpoint import Checkpoint
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.batch import StepResult, allows
from tests.runtime.fakes import SHAPE, FakeRunner

VOCABULARY = 49_203
END = 2


class MaskedToken(Exception):
    """The grammar's mask forbids the script's next token."""


class ScriptedRunner(FakeRunner):
    shape = replace(SHAPE, vocab_size=VOCABULARY)

    def __init__(self, tokenizer):
        super().__init__("scripted")
        self.tokenizer = tokenizer

    def set_script(self, text):
        self._script, self._start = [*self.tokenizer.encode(text), END], None

    def execute(self, layers, batch, hidden):
        super().execute(layers, batch, hidden)
        tokens = []
        for chunk in (chunk for chunk in batch.chunks if chunk.samples):
            if self._start is None and chunk.follows is not None:
                tokens += [END] * chunk.samples  # A step queued behind the previous reply.
                continue
            if self._start is None:
                cache = self._segments[layers].cache
                prompt = [token for block in chunk.blocks for token in cache[block]][: chunk.end]
                self.prompt, self._start = self.tokenizer.decode(prompt), chunk.end
            for end in range(chunk.end - chunk.samples + 1, chunk.end + 1):
                token = self._script[min(end - self._start, len(self._script) - 1)]
                row = end - (chunk.end - chunk.samples + 1)
                # The mask behind a wrong draft token is for another text.
                is_kept = chunk.drafts[:row] == tokens[len(tokens) - row :]
                if is_kept and chunk.steering and not allows(chunk.steering.row_mask(row), token):
                    raise MaskedToken(self.tokenizer.decode(self._script[: end - self._start + 1]))
                tokens.append(token)
        return StepResult(tokens)


async def serve_scripted_model(rig, smollm, folder, template, special, response_template=None):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template, tokenizer.response_template = template, response_template
    tokenizer.save_pretrained(folder)
    runner = ScriptedRunner(tokenizer)
    await rig.start_worker("a", runner)
    master_tokenizer = Tokenizer(str(folder), Checkpoint({"vocab_size": VOCABULARY}, {}))
    await rig.serve({"a": "0-11"}, shape=runner.shape, tokenizer=master_tokenizer)
    return runner
