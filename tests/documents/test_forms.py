"""Documents under a template that moves the system message to the last turn, as Mistral's does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from ringattn import LLM
from tests.helpers.documents import GREEDY
from tests.helpers.engines import TOKEN_BYTES
from tests.helpers.processes import serving, wait_for
from tests.helpers.tiny import SMALL_STEPS, add_tokenizer, expected_greedy, make_model

TEMPLATE = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}<|im_start|>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}"
)
TEXT, SYSTEM = "One mill, one ferry. " * 15, "Be brief."
ROOM_FOR_ONE = TOKEN_BYTES * 440


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moving")
    add_tokenizer(make_model(folder))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def chat_of(turns, text=""):
    later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}] * (turns - 1)
    return [{"role": "user", "content": f"{text}Why?"}, *later]


def expected(model, turns):
    messages = [{"role": "system", "content": SYSTEM}, *chat_of(turns, f"{TEXT}\n\n")]
    return expected_greedy(
        model, AutoTokenizer.from_pretrained(model).apply_chat_template(messages)["input_ids"], 5
    )


@pytest.mark.parametrize("memory", [ROOM_FOR_ONE, 3 * ROOM_FOR_ONE])
def test_later_turns_cost_one_more_prefill(moving, tmp_path, caplog, memory):
    with LLM(moving, **SMALL_STEPS, kv_cache_memory=memory) as llm:
        document = llm.add_document(TEXT, system=SYSTEM)
        outs = [llm.chat(chat_of(turns), document=document, **GREEDY) for turns in (1, 2)]
        llm.save_document(document, tmp_path / "saved")
        llm.reset_prefix_cache()
        outs.append(llm.chat(chat_of(3), document=document, **GREEDY))
        assert caplog.text.count("moves the system message") == 1
        outs.append(llm.chat(chat_of(1), document=document, **GREEDY))
        llm.delete_document(document)
        llm.reset_prefix_cache()
        assert llm.reports()[0].kv_tokens == 0
        outs.append(llm.chat(chat_of(2), document=llm.load_document(tmp_path / "saved"), **GREEDY))
    assert [out.token_ids for out in outs] == [expected(moving, turns) for turns in (1, 2, 3, 1, 2)]
    assert [outs[index].cached_tokens > 300 for index in (0, 2, 4)] == [True] * 3


@pytest.mark.parametrize("turns", [(1, 2, 1), (2, 1, 3)])
def test_a_list_may_have_both_forms(moving, turns):
    with LLM(moving, **SMALL_STEPS, kv_cache_memory=ROOM_FOR_ONE) as llm:
        outs = llm.chat(list(map(chat_of, turns)), document=llm.add_document(TEXT, system=SYSTEM), **GREEDY)
    assert [out.token_ids for out in outs] == [expected(moving, count) for count in turns]


def test_another_system_message_is_logged_and_leaves_the_pin(moving, caplog):
    with LLM(moving, **SMALL_STEPS) as llm:
        document = llm.add_document(TEXT, system=SYSTEM)
        llm.chat([{"role": "system", "content": "Rhyme."}, *chat_of(1)], document=document, **GREEDY)
        llm.reset_prefix_cache()
        assert llm.chat(chat_of(1), document=document, **GREEDY).cached_tokens >= document.tokens
    assert caplog.text.count("another use or system message") == 1


def test_the_service_moves_the_pin_too(moving, tmp_path):
    with serving(moving, "--kv-cache-memory", ROOM_FOR_ONE, "--document-dir", tmp_path) as server:
        extra = {"document": server.add_document(TEXT, system=SYSTEM)["id"], "ignore_eos": True}

        def ask(turns):
            return server.client.chat.completions.create(
                model=server.model, messages=chat_of(turns), max_tokens=5, temperature=0, extra_body=extra
            )

        with ThreadPoolExecutor(2) as pool:
            replies = [*pool.map(ask, (2, 2)), ask(3), ask(1)]
            assert server.log.count("moves the system message") == 2
            replies += pool.map(ask, (1, 2) * 6)
        wait_for(lambda: server.metric("documents") == 1)
    decode = AutoTokenizer.from_pretrained(moving).decode
    assert [reply.choices[0].message.content for reply in replies] == [
        decode(expected(moving, turns), skip_special_tokens=True) for turns in (2, 2, 3, 1, *(1, 2) * 6)
    ]
    assert replies[2].usage.prompt_tokens_details.cached_tokens > 300
