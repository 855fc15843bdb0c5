import logging
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import settings

from ringattn.cli import main
from tests.helpers.processes import ROOT
from tests.helpers.tiny import add_sentencepiece_tokenizer, add_tokenizer, add_tokenizer_model, make_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Fills numba's cache before parallel workers start. Else each of their ranks would compile the same."""
    if session.config.getoption("numprocesses", None) and not torch.cuda.is_available():
        command = [sys.executable, "-m", "tests.helpers.compile_kernels"]
        jobs = [subprocess.Popen([*command, dtype], cwd=ROOT) for dtype in ("float32", "bfloat16")]
        for job in jobs:
            job.wait()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model without a tokenizer."""
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """The same model with a tokenizer and a chat template."""
    return add_tokenizer(make_model(tmp_path_factory.mktemp("chatty")))


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    """The same model with a tokenizer that falls back on bytes."""
    return add_sentencepiece_tokenizer(make_model(tmp_path_factory.mktemp("sentencepiece")))


@pytest.fixture(scope="session")
def sentencepiece_only(tmp_path_factory):
    return add_tokenizer_model(make_model(tmp_path_factory.mktemp("tokenizer-model"), vocab_size=400))


@pytest.fixture
def editable(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture
def cli(monkeypatch, capsys):
    """The command line within this process, which saves starting torch: (status, stdout, stderr)."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["ringattn", *map(str, args)])
        log = logging.getLogger("ringattn")
        for name, value in (("handlers", []), ("propagate", True), ("level", log.level)):
            monkeypatch.setattr(log, name, value)
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run
