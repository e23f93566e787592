from tests.runtime.fakes import FakeTokenizer


class DropsTheFirstSpace(FakeTokenizer):
    """As SentencePiece does."""

    def decode(self, tokens, skip_special_tokens=True):
        return super().decode(tokens).removeprefix(" ")


async def test_the_pieces_of_a_text_add_up_to_it(rig):
    await rig.serve({"a": "0-11"}, tokenizer=DropsTheFirstSpace())
    body = {"prompt": "a b a", "with_pieces": True, "return_token_strs": True}
    answer = await (await rig.http.post("/tokenize", json=body)).json()
    assert answer["token_strs"] == [entry["piece"] for entry in answer["tokens"]] == list("a b a")
