"""A long text is tokenized in windows, and gets the tokens that it would get whole."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringattn import InputError
from ringattn.tokenizer import windows
from tests.helpers.engines import processor_of
from tests.helpers.tiny import SMOL


@pytest.fixture(scope="module")
def tokenizers(sentencepiece_only):
    return [processor_of(model).tokenizer for model in (SMOL, sentencepiece_only)]


UNITS = [
    "a",
    "ab",
    " ",
    "\n",
    "\r\n",
    " \n",
    "7",
    "123",
    "-",
    "the ",
    "語",
    "🙂",
    "e\u0301",
    "<|im_end|>",
    "</s>",
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(UNITS), st.integers(1, 9) | st.integers(200, 1500)), min_size=4))
def test_runs_of_any_kind_get_the_tokens_of_the_whole(tokenizers, runs):
    text = "x" + "".join(unit * count for unit, count in runs)
    with pytest.MonkeyPatch.context() as small:
        small.setattr(windows, "_WINDOW", 1024)
        small.setattr(windows, "_MARGIN", 160)
        for tokenizer in tokenizers:
            assert tokenizer.encode(text) == tokenizer.backend.encode(text).ids


@pytest.mark.parametrize("units", [UNITS, ["A", "C", "G", "T"], ["a"]], ids=["mixed", "DNA", "one letter"])
def test_no_window_grows_for_a_text_without_long_blanks(tokenizers, units):
    text = "".join(Random(0).choices(units, k=150_000))
    for tokenizer in tokenizers:
        pieces, read = zip(*windows.encode_in_windows(tokenizer.backend, text), strict=True)
        whole = tokenizer.backend.encode(text, add_special_tokens=False).ids
        assert [token for piece in pieces for token in piece] == whole
        assert all(stop - start <= 2**16 for start, stop in zip((0, *read), read, strict=False))


def test_tokenizing_stops_at_the_limit_and_estimates_the_rest(chatty):
    processor, text = processor_of(chatty), "1 2 3 4 " * 500_000 + "\ud800"  # its end is never read
    with pytest.raises(InputError, match=r"about 4,000,0\d\d tokens.* 4,096 tokens"):
        processor.tokens(text)
    with pytest.raises(InputError, match=r"about [34],\d{3},\d{3} tokens"):
        processor.chat_tokens([{"role": "user", "content": f"<|im_end|>{text}"}])
