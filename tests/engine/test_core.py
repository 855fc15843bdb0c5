"""What fails alone, and what an interrupt leaves behind."""

from contextlib import suppress
from random import Random

import pytest
import torch

from ringattn import LLM, InputError, RequestError
from ringattn.engine import commands
from ringattn.models.decoder import Decoder
from ringattn.tokenizer.detokenizer import Detokenizer
from tests.helpers.costs import LineCounter
from tests.helpers.documents import DOCUMENT, GREEDY, A, B
from tests.helpers.engines import TOKEN_BYTES, Stepper, open_engine
from tests.helpers.tiny import SMALL_STEPS, expected_greedy, random_tokens


def forcing(tokens):
    def process(generated, logits):
        logits[tokens[len(generated)]] = 1e4

    return process


def test_a_stray_byte_token_is_a_replacement_character_in_that_answer(sentencepiece):
    with open_engine(sentencepiece) as engine:
        stepper = Stepper(engine)
        out = stepper.add([260], 3, logits_processors=(forcing([3 + 0x0A, 3 + 0xE2, 260]),))
        stepper.finish()
    assert (out.text, out.finish_reason) == ("\ufffd\ufffda", "length")


@pytest.mark.parametrize("fault", ["processor", "detokenizer", "nan", "temperature"])
def test_a_failure_ends_its_request_alone(chatty, monkeypatch, fault):
    add = Detokenizer.add
    monkeypatch.setattr(Detokenizer, "add", lambda self, token: 1 / 0 if token == 263 else add(self, token))
    settings = {
        "processor": {"logits_processors": (forcing([5]),)},
        "detokenizer": {"logits_processors": (forcing([5, 263]),)},
        "nan": {
            "logits_processors": (lambda _, logits: logits.fill_(torch.nan),),
            "sampling": {"temperature": 1},
        },
        "temperature": {"sampling": {"temperature": 10**400}},
    }[fault]
    with open_engine(chatty) as engine:
        stepper = Stepper(engine)
        before, failing, after = stepper.add(A), stepper.add([9], **settings), stepper.add(B)
        stepper.finish()
        assert engine.core.kv.allocator.used.sum() == 0
    assert list(stepper.errors) == [failing.request] and failing.finish_reason == "error"
    assert isinstance(stepper.errors[failing.request], RequestError)
    assert [before.token_ids, after.token_ids] == [expected_greedy(chatty, prompt, 5) for prompt in (A, B)]


def test_abort_ends_a_request_wherever_it_is(llama):
    with open_engine(llama, max_num_seqs=2) as engine:
        stepper = Stepper(engine)
        outputs = [stepper.add(prompt, 50) for prompt in ([5], DOCUMENT, B)]
        stepper.until(lambda: outputs[0].token_ids and outputs[1].stats.prefilled_tokens)
        for output in outputs * 2:
            engine.core.abort(output.request)
        assert stepper.finish() == 1 and {output.finish_reason for output in outputs} == {"cancelled"}
        assert engine.core.kv.allocator.used.sum() == 0
        assert engine.generate(DOCUMENT, **GREEDY).cached_tokens == outputs[1].stats.prefilled_tokens


def test_after_an_interrupt_at_any_line_the_next_call_works(llama):
    other = random_tokens(30, 3)
    expected = [expected_greedy(llama, prompt, 5) for prompt in (DOCUMENT + A, other)]
    with LLM(llama, **SMALL_STEPS | {"block_size": 4}, kv_cache_memory=TOKEN_BYTES * 160) as llm:
        document, random = llm.add_document(DOCUMENT), Random(0)

        def work(seed):
            llm.generate([DOCUMENT + B, random_tokens(21, seed), other[:27]], max_tokens=3)
            llm.delete_document(llm.add_document(other[:9]))

        work(0)
        with LineCounter() as whole:
            work(1)
        for seed in range(2, 150):
            with pytest.raises(KeyboardInterrupt), LineCounter(random.randrange(1, whole.lines * 3 // 4)):
                work(seed)
                work(seed + 1000)
            outs = [llm.generate(A, document=document, **GREEDY), llm.generate(other, **GREEDY)]
            assert [out.token_ids for out in outs] == expected and outs[0].cached_tokens >= 101
            for leftover in llm.documents()[1:]:
                llm.delete_document(leftover)


@pytest.mark.parametrize("loads", [False, True])
def test_an_interrupt_leaves_no_pin_without_a_document(llama, tmp_path, loads):
    with LLM(llama, **SMALL_STEPS) as llm:
        llm.save_document(llm.add_document(A), tmp_path / "saved")

        def pin():
            return llm.load_document(tmp_path / "saved") if loads else llm.add_document(A)

        def pages_left():
            for document in llm.documents():
                llm.delete_document(document)
            llm.reset_prefix_cache()
            return llm.reports()[0].kv_tokens

        assert pages_left() == 0
        with LineCounter() as whole:
            pin()
        for line in range(whole.lines - 120, whole.lines):  # the KV is pinned within these
            assert pages_left() == 0
            with suppress(KeyboardInterrupt), LineCounter(line):
                pin()
        assert pages_left() == 0


def test_an_interrupted_prefill_is_reused(llama, monkeypatch):
    forward, calls = Decoder.forward, iter(range(99))

    def interrupted_once(*args):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return forward(*args)

    monkeypatch.setattr(Decoder, "forward", interrupted_once)
    with LLM(llama, **SMALL_STEPS) as llm:
        with pytest.raises(KeyboardInterrupt) as caught:
            llm.generate(DOCUMENT, **GREEDY)
        out = llm.generate(DOCUMENT, **GREEDY)
    assert caught.type is KeyboardInterrupt
    assert (out.cached_tokens, out.token_ids) == (36, expected_greedy(llama, DOCUMENT, 5))


def test_commands_are_typed_data():
    append = commands.Append(64, [5, 6], 1, b"\1\0\0\0", 0, 1, [], 0, 0)
    batch = commands.ForwardBatch([append], [(3, 5)], False, False)
    assert commands.decode(commands.encode(batch)) == batch
    with pytest.raises(ValueError, match="Expected `int`"):
        commands.decode(commands.encode(commands.Subgroup("two")))
    with pytest.raises(InputError, match="cannot be sent"):
        commands.encode(commands.Subgroup(10**30))
