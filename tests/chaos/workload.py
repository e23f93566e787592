"""The storm's models, and its seeded requests."""

import itertools
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.runtime.api.costly import formatted
from tests.runtime.drafts import save_draft
from tests.runtime.tiny import tiny_model

LAYERS, CONTEXT = 6, 512
CHAT = "/v1/chat/completions"

_SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}}
_FORMS = [
    (CHAT, {"stream_options": {"include_usage": True}}),
    (CHAT, {"n": 3}),
    (CHAT, {"logprobs": True, "top_logprobs": 2, "frequency_penalty": 1}),
    (CHAT, formatted(_SCHEMA | {"minItems": 30})),
    ("/v1/completions", {"echo": True, "logprobs": 1}),
    ("/v1/responses", {}),
    ("/v1/messages", {}),
    ("/api/chat", {}),
]


def save_models(folder, draft_folder):
    """A token is a byte, so a reply is often interrupted in the middle of a character."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|end|>"]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=symbols[-1],
        chat_template="{% for message in messages %}{{ message.content }}\n{% endfor %}",
    ).save_pretrained(folder)
    ends = {"bos_token_id": None, "eos_token_id": len(symbols) - 1}
    model = tiny_model("llama", vocab_size=len(symbols), num_hidden_layers=LAYERS, **ends)
    model.save_pretrained(folder)
    save_draft(model, folder, draft_folder)


def long_requests(random):
    """The path and body of every form of request: streamed and not, greedy and sampled."""
    return [
        (path, _body(random, path, 150, random.randint(60, 160), temperature, stream) | options)
        for (path, options), stream, temperature in itertools.product(_FORMS, [True, False], [0, 1])
    ]


def short_request(random):
    return CHAT, _body(random, CHAT, 30, 4, random.choice([0, 1]), stream=True)


def _body(random, path, most_words, tokens, temperature, stream):
    # The tokenizers library caches up to 10,000 words, so new words would look like a leak.
    prompt = " ".join(random.choices(string.ascii_letters, k=random.randint(1, most_words)))
    messages = [{"role": "user", "content": prompt}]
    sampling = {"temperature": temperature, "seed": random.getrandbits(31)}
    match path:
        case "/v1/completions":
            body = {"prompt": prompt, "max_tokens": tokens, **sampling}
        case "/v1/responses":
            body = {"input": messages, "max_output_tokens": tokens, **sampling}
        case "/api/chat":
            body = {"messages": messages, "options": {"num_predict": tokens, **sampling}}
        case _:
            body = {"messages": messages, "max_tokens": tokens, **sampling}
    return body | {"stream": stream}
