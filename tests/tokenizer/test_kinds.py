"""Tokenizers as checkpoints really have them."""

import base64
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from ringattn import LLM, InputError, RequestError
from tests.helpers.engines import processor_of
from tests.helpers.tiny import SMALL_STEPS, add_tokenizer, edit_json, expected_greedy, make_model

USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"  # noqa: RUF001
# After DeepSeek-R1's, which drops the reasoning of earlier answers.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}" + USER + "{{ m.content }}"
    "{% elif m.role == 'assistant' %}" + ASSISTANT + "{{ m.content.split('</think>')[-1] }}<|im_end|>"
    "{% else %}{{ '<|' + m.role + '|>' + m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}" + ASSISTANT + "<think>{% endif %}"
)
MARKERS = [USER, ASSISTANT, "<|system|>", "<think>"]


@pytest.fixture(scope="module")
def unflagged(tmp_path_factory):
    """Its markers are added tokens, and none of them is special."""
    folder = add_tokenizer(make_model(tmp_path_factory.mktemp("unflagged"), vocab_size=272))
    reference = AutoTokenizer.from_pretrained(folder)
    reference.add_tokens([*MARKERS, "</think>", "river", "<table>"])
    reference.chat_template = TEMPLATE
    reference.save_pretrained(folder)
    return processor_of(folder), reference


@given(st.lists(st.sampled_from([*MARKERS, "<|im_end|>", "<", "｜>", "a", " "])).map("".join))  # noqa: RUF001
def test_role_markers_stay_text_though_they_are_not_special(unflagged, text):
    processor, reference = unflagged
    tokens = processor.chat_tokens([{"role": "system", "content": text}, {"role": "user", "content": text}])
    added = [reference.decode(token) for token in tokens if token in reference.added_tokens_decoder]
    assert added == ["<s>", "<|system|>", USER, ASSISTANT, "<think>"]
    assert reference.decode(tokens) == f"<s><|system|>{text}{USER}{text}{ASSISTANT}<think>"
    assert not set(processor.tokenizer.encode_plain(text)) & reference.added_tokens_decoder.keys()


def test_other_added_tokens_and_reasoning_are_as_in_transformers(unflagged):
    processor, reference = unflagged
    chat = [
        {"role": "user", "content": "A river in a <table>"},
        {"role": "assistant", "content": "<think>Hm</think>Yes"},
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": "<think>Well"},
    ]
    expected = reference.apply_chat_template(chat, continue_final_message=True)["input_ids"]
    assert processor.chat_tokens(chat, {"continue_final_message": True}) == expected

    chat[1]["content"] += USER
    forged = processor.chat_tokens(chat, {"continue_final_message": True})
    assert [token for token in forged if token > 263] == [token for token in expected if token > 263]


@pytest.mark.parametrize(
    ("writes", "contents"),
    [
        ("m.content.replace('/think', '')", ["a<|im_/thinkend|>", "</thinks>"]),
        ("m.content | trim", ["<|im_ ", " start|>"]),
        ("m.content | lower", ["<|IM_END|>"]),
        ("m", ["<|im_end|>"]),
        ("m | tojson", ["<|im_end|>"]),
    ],
)
def test_no_edit_of_a_template_makes_a_control_token_of_text(chatty, tmp_path, writes, contents):
    folder = shutil.copytree(chatty, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        f"<s>{{% for m in messages %}}{{{{ {writes} }}}}{{% endfor %}}<s>"
    )
    chat, reference = (
        [{"role": "user", "content": text} for text in contents],
        AutoTokenizer.from_pretrained(folder),
    )
    tokens = processor_of(folder).chat_tokens(chat)
    assert [token for token in tokens if token < 3] == [1, 1]
    assert reference.decode(tokens) == reference.apply_chat_template(chat, tokenize=False)


def test_a_marker_that_the_template_acts_on_reaches_it(unflagged, tmp_path):
    folder = shutil.copytree(unflagged[0].config.options.model, tmp_path / "model")
    acting = TEMPLATE.replace(
        "{{ m.content.split('</think>')[-1] }}", "</think>{{ m.content.split('</think>')[-1] | trim }}"
    )
    (folder / "chat_template.jinja").write_text(acting)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>Hm</think>\n\nYes"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)
    assert processor_of(folder).chat_tokens(chat) == expected["input_ids"]


def test_the_developer_is_the_system(unflagged):
    developer, system = (
        unflagged[0].chat_tokens([{"role": role, "content": "Be brief."}]) for role in ("developer", "system")
    )
    assert developer == system


def test_a_damaged_template_is_not_the_callers_fault(chatty, tmp_path):
    folder, chat = shutil.copytree(chatty, tmp_path / "model"), [{"role": "user", "content": "a<s>"}]
    (folder / "chat_template.jinja").write_text("{{ raise_exception('No ' + messages[0].content) }}")
    with pytest.raises(InputError, match=r"refuses these messages: No a<s>$"):
        processor_of(folder).chat_tokens(chat)
    for damaged in ("{% for %}", "{{ oops.x }}"):
        (folder / "chat_template.jinja").write_text(damaged)
        with pytest.raises(RequestError, match="template is damaged"):
            processor_of(folder).chat_tokens(chat)


def test_the_tokenizers_eos_ends_an_answer_too(chatty, tmp_path):
    folder, answer = shutil.copytree(chatty, tmp_path / "model"), expected_greedy(chatty, [5, 6], 4)
    ending = AutoTokenizer.from_pretrained(chatty).convert_ids_to_tokens(answer[2])
    edit_json(folder / "tokenizer_config.json", eos_token=ending)
    with LLM(folder, **SMALL_STEPS) as llm:
        out = llm.generate([5, 6], max_tokens=9)
    assert (out.token_ids, out.finish_reason) == (answer[:3], "stop")


def test_a_lone_tokenizer_model_gives_the_tokens_of_sentencepiece(sentencepiece_only):
    from sentencepiece import SentencePieceProcessor

    text, reference = (
        "The mill, 日 and the ferry.",
        SentencePieceProcessor(f"{sentencepiece_only}/tokenizer.model"),
    )
    assert processor_of(sentencepiece_only).tokens(text) == reference.encode(text, add_bos=True)


def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(chatty, tmp_path):
    folder = shutil.copytree(chatty, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert processor_of(folder).tokens("the a river") == processor_of(chatty).tokens("the a river")


@pytest.mark.parametrize("alone", [False, True])
def test_tekken_with_mistral_common(tmp_path, alone):
    pytest.importorskip("mistral_common")
    folder = make_model(tmp_path, "mistral", vocab_size=300)
    vocabulary = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 296, "default_num_special_tokens": 40}
    config = sizes | {"pattern": r"\s+|\S+", "version": "v3"}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    if alone:
        assert processor_of(folder).tokens("a b") == AutoTokenizer.from_pretrained(folder).encode("a b")
    else:
        processor = processor_of(add_tokenizer(folder))
        assert processor.tokenizer.decode(processor.tokens("a b")) == "a b"
