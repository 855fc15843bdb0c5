"""A save that is cut short leaves nothing behind for good."""

import os
import signal

import pytest

from ringattn import LLM
from ringattn.documents.drafts import drafted
from ringattn.kv_cache.files import KVFiles
from tests.helpers.documents import DOCUMENT
from tests.helpers.tiny import SMALL_STEPS


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_during_a_save_clears_its_draft(cli, chatty, tmp_path, monkeypatch, ranks):
    def write_then_signal(*args, write=KVFiles.write):
        write(*args)
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # it would end the tests
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(KVFiles, "write", write_then_signal)
    (tmp_path / "a.txt").write_text("The mill was built in 1802. " * 9)
    args = ["--file", tmp_path / "a.txt", "--save", tmp_path / "saved", "--ranks", ranks]
    assert cli("prefill", "--model", chatty, *args)[0] == 143
    assert os.listdir(tmp_path) == ["a.txt"]


def test_a_save_clears_the_drafts_of_killed_writers_and_no_other(llama, tmp_path):
    with drafted(tmp_path / "slow") as running, LLM(llama, **SMALL_STEPS) as llm:
        (running / "kv").touch()
        (tmp_path / ".ringattn-saving-killed").mkdir()
        (tmp_path / ".ringattn-saving-killed/kv").touch()
        llm.save_document(llm.add_document(DOCUMENT), tmp_path / "quick")
    assert sorted(os.listdir(tmp_path)) == ["quick", "slow"] and os.listdir(tmp_path / "slow") == ["kv"]
