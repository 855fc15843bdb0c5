"""Reuse, pinned documents and saved ones, through the Python interface."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ringattn import LLM, InputError
from ringattn.documents.prefix import DocumentPrefix
from ringattn.documents.store import DocumentStore
from ringattn.kv_cache import files as kv_files
from tests.helpers.documents import DOCUMENT, GREEDY, A, B, load, save
from tests.helpers.engines import TOKEN_BYTES, logprobs, open_engine, processor_of
from tests.helpers.ranks import agreed
from tests.helpers.tiny import (
    SMALL_STEPS,
    SMOL,
    add_tokenizer,
    edit_json,
    expected_greedy,
    make_model,
    random_tokens,
)


def questions_and_an_eviction(folder):
    with LLM(folder, kv_cache_memory=TOKEN_BYTES * 60, **SMALL_STEPS) as llm:
        prompts = [DOCUMENT + A, DOCUMENT + B, DOCUMENT + A, random_tokens(160, 9), DOCUMENT + B]
        answers = [llm.generate(prompt, **GREEDY) for prompt in prompts]
        held = [report.kv_tokens for report in llm.reports()]
        return prompts, answers, held


def test_questions_share_a_document_and_all_ranks_evict_alike(llama):
    prompts, answers, held = agreed(3, questions_and_an_eviction, llama)
    assert [out.token_ids for out in answers] == [expected_greedy(llama, prompt, 5) for prompt in prompts]
    assert [out.cached_tokens for out in answers[:4]] == [0, 101, 105, 0] and answers[4].cached_tokens < 20
    assert max(held) <= 60


def test_questions_at_the_same_time_share_one_copy(llama):
    with LLM(llama, **SMALL_STEPS) as llm, ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: llm.generate(DOCUMENT + [n] * 3, **GREEDY), range(3, 9)))
        assert llm.reports()[0].kv_tokens <= 101 + 6 * (3 + 4 + 8)  # each may repeat four blocks


def test_a_pinned_document_outlives_pressure_until_it_is_deleted(llama):
    with LLM(llama, kv_cache_memory=TOKEN_BYTES * 160, **SMALL_STEPS) as llm:
        document = llm.add_document(DOCUMENT)
        for seed in range(1, 5):
            llm.generate(random_tokens(50, seed), **GREEDY)
        with pytest.raises(InputError, match="beside 1 document"):
            llm.generate(random_tokens(100, 7), **GREEDY)
        llm.reset_prefix_cache()
        out = llm.generate(A, document=document, **GREEDY)
        assert (out.cached_tokens, out.token_ids) == (101, expected_greedy(llama, DOCUMENT + A, 5))
        assert llm.documents() == [document]
        llm.delete_document(document)
        assert llm.reports()[0].kv_tokens == 0
        with pytest.raises(InputError, match="no document"):
            llm.generate(A, document=document)


def test_deleting_a_document_frees_its_own_kv_and_no_other(llama):
    chat, opening = DOCUMENT[:31] + random_tokens(20, 4), DOCUMENT[:40]
    with LLM(llama, **SMALL_STEPS) as llm:
        llm.generate([chat, opening], max_tokens=1)
        before = llm.reports()[0].kv_tokens
        document = llm.add_document(DOCUMENT)
        llm.generate([A, B], document=document, **GREEDY)
        llm.delete_document(document)
        assert llm.reports()[0].kv_tokens == before
        assert [out.cached_tokens for out in llm.generate([chat, opening], max_tokens=1)] == [50, 39]


def test_deleting_reaches_questions_that_had_other_frequencies(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 32}
    with LLM(
        make_model(tmp_path, rope_parameters={"rope_type": "longrope", **factors}), **SMALL_STEPS
    ) as llm:
        document = llm.add_document(DOCUMENT[:30])
        llm.generate(B, document=document, **GREEDY)
        llm.delete_document(document)
        assert llm.reports()[0].kv_tokens == 0


def test_a_document_that_is_deleted_in_use_goes_when_its_answer_ends(chatty):
    with LLM(chatty, **SMALL_STEPS) as llm:
        document = llm.add_document(DOCUMENT)
        whole = llm.generate(A, document=document, max_tokens=30, ignore_eos=True).text
        pieces = llm.stream(A, document=document, max_tokens=30, ignore_eos=True)
        first = next(pieces)
        llm.delete_document(document)
        assert llm.reports()[0].kv_tokens > 100
        assert first + "".join(pieces) == whole and llm.reports()[0].kv_tokens == 0


def test_documents_that_fit_only_by_sharing_come_back_and_others_once_there_is_room(llama, tmp_path):
    texts = [DOCUMENT + random_tokens(9, seed) for seed in (1, 2, 3)] + [random_tokens(20, 7)]
    with LLM(llama, **SMALL_STEPS) as llm:
        for name, text in enumerate(texts):
            llm.save_document(llm.add_document(text), tmp_path / str(name))
            os.utime(tmp_path / str(name) / "document.safetensors", (name, name))
    with open_engine(llama, kv_cache_memory=TOKEN_BYTES * 140) as engine:
        store = DocumentStore(engine.core, tmp_path)
        store.load_all()
        assert [entry.status for entry in store.entries()] == ["ready", "ready", "ready", "failed"]
        out = engine.generate(texts[2] + A, **GREEDY)
        assert (out.cached_tokens, out.token_ids) == (110, expected_greedy(llama, texts[2] + A, 5))
        store.delete("0")
        store.load_those_without_room()
        assert [entry.status for entry in store.entries()] == ["ready"] * 3


@pytest.fixture(scope="module")
def smol():
    return processor_of(SMOL)


fragments = st.lists(
    st.sampled_from(["the", " ", "\n", "a", "ing", "7", "'", "s", "é", "<|im_end|>", "-" * 700])
)


@settings(max_examples=60)
@given(ending=fragments, question=fragments, system=st.sampled_from([None, "Be brief."]), raw=st.booleans())
def test_naming_a_document_gives_the_tokens_of_sending_it(smol, ending, question, system, raw):
    text, question = "Words and more words. " * 100 + "".join(ending), "".join(question)
    prefix = DocumentPrefix.of(smol, text, None if raw else system, raw)
    opening = [{"role": "system", "content": system}] if system and not raw else []
    chat = prefix.chat_tokens(smol, [{"role": "user", "content": question}], None).tolist()
    continued = prefix.prompt_tokens(smol, question).tolist()
    assert chat == smol.chat_tokens([*opening, {"role": "user", "content": f"{text}\n\n{question}"}])
    assert continued == smol.tokens(text + question)
    assert (continued if raw else chat)[:490] == prefix.tokens[:490].tolist() and len(prefix.tokens) > 490


def test_questions_share_their_documents_array(smol):
    prefix = DocumentPrefix.of(smol, "Words and more words. " * 300, raw=True)
    numbered = DocumentPrefix.of(smol, prefix.tokens)
    for document, question in ((prefix, "Why?"), (prefix, [5, 6]), (numbered, "Why?")):
        tokens = document.prompt_tokens(smol, question)
        assert tokens.head is document.tokens and len(tokens.tail) < 16


def test_a_templates_date_stays_that_of_the_document(chatty, tmp_path, monkeypatch):
    folder = shutil.copytree(chatty, tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text("{{ strftime_now('%Y-%m-%d') }}" + template.read_text())
    processor = processor_of(folder)
    with monkeypatch.context() as past:
        past.setattr("time.time", lambda: 1e9)
        prefix = DocumentPrefix.of(processor, "Some text that is long enough.")
    tokens = prefix.chat_tokens(processor, [{"role": "user", "content": "Why?"}], None).tolist()
    assert (
        processor.tokenizer.decode(tokens).startswith("2001-09-09")
        and tokens[: len(prefix.tokens)] == prefix.tokens.tolist()
    )


def test_dynamic_scaling_cannot_pin_past_the_trained_length(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    with LLM(make_model(tmp_path, rope_parameters=rope, max_position_embeddings=32), **SMALL_STEPS) as llm:
        assert llm.add_document(DOCUMENT[:20]).tokens == 20
        with pytest.raises(InputError, match="YaRN"):
            llm.add_document(DOCUMENT)


@pytest.fixture(scope="module")
def stored(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "document"
    agreed(3, save, llama, folder)
    return folder


@pytest.mark.parametrize(("ranks", "block_size"), [(1, 2), (2, 5), (3, 2), (4, 64)])
def test_a_saved_document_loads_on_any_ring(llama, stored, ranks, block_size):
    options = SMALL_STEPS | {"block_size": block_size, "query_threshold": 8}
    assert agreed(ranks, load, llama, stored, options) == (101, expected_greedy(llama, DOCUMENT + A, 5), 0)


@pytest.mark.parametrize("victim", ["document.safetensors", "kv-1-2.safetensors"])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove", "swap", "zero"])
def test_damage_is_refused_by_name(llama, stored, tmp_path, victim, harm):
    folder = shutil.copytree(stored, tmp_path / "copy")
    data = (folder / victim).read_bytes()
    body = 8 + int.from_bytes(data[:8], "little")
    (folder / victim).unlink()
    harmed = {
        "flip": data[:-600] + bytes([data[-600] ^ 1]) + data[-599:],
        "cut": data[:-9],
        "swap": (folder / "kv-0-2.safetensors").read_bytes(),
        "zero": data[:body].ljust(len(data), b"\0"),
    }
    if harm in harmed:
        (folder / victim).write_bytes(harmed[harm])
    with LLM(llama, **SMALL_STEPS) as llm:
        with pytest.raises(InputError, match=victim):
            llm.load_document(folder)
        assert (llm.documents(), llm.reports()[0].kv_tokens) == ([], 0)


def test_a_mismatch_is_refused_by_name(editable, stored):
    for named, options in (
        ("dtype", {"dtype": "bfloat16"}),
        ("rope", {"rope_parameters": {"rope_theta": 99}}),
    ):
        with pytest.raises(InputError, match=f"other {named}"):
            load(editable, stored, SMALL_STEPS | options)
    edit_json(editable / "config.json", use_cache=False)  # another path and a harmless change are no mismatch
    assert load(editable, stored)[0] == 101
    weights = {name: tensor.clone() for name, tensor in load_file(editable / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][77, 3] += 1
    save_file(weights, editable / "model.safetensors")
    with pytest.raises(InputError, match="other weights"):
        load(editable, stored)


def test_a_failed_save_leaves_nothing_and_none_overwrites(llama, stored, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with LLM(llama, **SMALL_STEPS) as llm:
        document = llm.add_document(DOCUMENT)
        with pytest.raises(InputError, match="exists"):
            llm.save_document(document, stored)
        monkeypatch.setattr(kv_files, "flush", full_disk)
        with pytest.raises(InputError, match="No space"):
            llm.save_document(document, tmp_path / "new")
    assert list(tmp_path.iterdir()) == []


def test_a_newer_format_is_refused(llama, stored, tmp_path):
    with safe_open(stored / "document.safetensors", "pt") as file:
        metadata = file.metadata() | {"version": "2"}
    save_file(load_file(stored / "document.safetensors"), tmp_path / "document.safetensors", metadata)
    with pytest.raises(InputError, match="version 2"):
        load(llama, tmp_path)


def test_the_command_line_saves_and_loads(cli, chatty, tmp_path):
    (tmp_path / "a.txt").write_text("The river runs. " * 30)
    source = ["--model", chatty, "--dtype=float32"]
    assert cli("prefill", *source, "--file", tmp_path / "a.txt", "--save", tmp_path / "kv")[0] == 0
    ask = ["generate", *source, "--prompt=Why?", "--max-tokens=6", "--json"]
    warm, cold = (
        json.loads(cli(*ask, flag, tmp_path / name)[1])
        for flag, name in (("--document", "kv"), ("--file", "a.txt"))
    )
    assert warm["token_ids"] == cold["token_ids"] and warm["cached_tokens"] > 400


def test_a_document_of_format_1_still_loads():
    """Two ranks wrote it, with this model's dummy weights. Never write it again."""
    folder = Path(__file__).parent / "format-1"
    with LLM(folder, load_format="dummy", **SMALL_STEPS) as llm:
        cold = llm.generate([*range(3, 15), 20], **GREEDY).token_ids
        llm.reset_prefix_cache()
        out = llm.generate([20], document=llm.load_document(folder / "document"), **GREEDY)
    assert (out.cached_tokens, out.token_ids) == (12, cold)


FINGERPRINTS = Path(__file__).parent / "format-1/fingerprints"


@pytest.mark.parametrize(("name", "options"), json.loads((FINGERPRINTS / "options.json").read_text()).items())
def test_format_1_loads_with_each_kind_of_fingerprint(tmp_path, name, options):
    """This format's first release wrote them on two ranks, with these options. Never write them again."""
    model = add_tokenizer(shutil.copytree(FINGERPRINTS / "model", tmp_path / "model"))
    with open_engine(model, **options | {"tensor_parallel": 1}) as engine:
        prefix = DocumentStore(engine.core).load(FINGERPRINTS / name).prefix
        tokens = prefix.chat_tokens(
            engine.core.processor, [{"role": "user", "content": "Why?"}], None
        ).tolist()
        length = len(prefix.tokens)
        warm = engine.score(tokens, length + 1)
    with open_engine(model, **options | {"tensor_parallel": 1}) as engine:
        engine.generate(tokens[:length], max_tokens=0)
        cold = engine.score(tokens, length + 1)
    assert warm.stats.cached_tokens == length
    assert logprobs(warm) == pytest.approx(logprobs(cold), abs=0.2 if "16" in name or "8" in name else 1e-3)
