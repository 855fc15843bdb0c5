"""A document that tests save on one ring and load on another."""

from ringattn import LLM
from ringattn.kv_cache import files as kv_files
from tests.helpers.tiny import SMALL_STEPS, random_tokens

DOCUMENT, A, B = random_tokens(101), random_tokens(5, 1), random_tokens(7, 2)
GREEDY = {"max_tokens": 5, "ignore_eos": True}


def save(model, folder, options=SMALL_STEPS):
    kv_files._PART_BYTES = 512 * 9
    with LLM(model, **options) as llm:
        llm.generate(DOCUMENT[:40], **GREEDY)  # so that the document spans pages of an earlier prompt
        llm.save_document(llm.add_document(DOCUMENT), folder)


def load(model, folder, options=SMALL_STEPS):
    with LLM(model, **options) as llm:
        out = llm.generate(A, document=llm.load_document(folder), **GREEDY)
        return out.cached_tokens, out.token_ids, sum(report.kv_bytes_sent for report in llm.reports())
