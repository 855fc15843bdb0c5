import json
import os
import re
import signal
import subprocess
import sys

import pytest

from ringattn.cli.options import configured
from ringattn.config.architecture import read_architecture
from ringattn.config.engine import EngineOptions
from tests.helpers import shapes
from tests.helpers.processes import (
    ENVIRONMENT,
    ROOT,
    alive,
    children,
    listening_addresses,
    run,
    start,
    wait_for,
)
from tests.helpers.tiny import expected_greedy

FAST = ["--dtype", "float32", "--block-size", 4, "--chunk-size", 16, "--max-tokens", 8, "--ignore-eos"]
DOCUMENT = "Café au lait, twice a day.\n" * 5
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def answer(chatty):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": f"{DOCUMENT}\n\nWhy?"}]
    tokens = AutoTokenizer.from_pretrained(chatty).apply_chat_template(messages, add_generation_prompt=True)
    return expected_greedy(chatty, tokens["input_ids"], 8)


def test_torchrun_speaks_once(chatty, answer, tmp_path):
    (tmp_path / "a.txt").write_bytes(DOCUMENT.replace("\n", "\r\n").encode("utf-16"))
    args = ["generate", "--model", chatty, "--file", tmp_path / "a.txt", "--prompt", "Why?", "--json", *FAST]
    done = run(*args, torchrun=2)
    assert done.returncode == 0, done.stderr
    out = json.loads(done.stdout)
    assert out["token_ids"] == answer and out["ttft_s"] > 0
    assert done.stderr.count("RoPE: ") == done.stderr.count("Rank 1 holds") == 1


def test_ranks_with_stdin(chatty, answer):
    args = ["generate", "--model", chatty, "--ranks", 3, "--file", "-", "--prompt", "Why?", "--json", *FAST]
    done = run(*args, input=DOCUMENT)
    assert json.loads(done.stdout)["token_ids"] == answer, done.stderr


def test_text_streams_to_stdout(cli, chatty):
    args = ["generate", "--model", chatty, "--raw", "--prompt", "Once", *FAST]
    assert cli(*args)[1] == json.loads(cli(*args, "--json")[1])["text"] + "\n"


def test_control_characters_reach_a_pipe_but_not_a_terminal(cli, chatty, monkeypatch):
    args = ["generate", "--model", chatty, "--raw", "--prompt", "Once", "--max-tokens", 200, "--ignore-eos"]
    piped = cli(*args)[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    controls = "[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    assert re.search(controls, piped)
    assert cli(*args)[1] == re.sub(controls, lambda match: f"\\x{ord(match[0]):02x}", piped)


def test_a_mistake_under_torchrun_is_one_message(chatty):
    done = run("generate", "--model", chatty, "--prompt", "x" * 5000, torchrun=2)
    assert done.returncode != 0
    assert done.stderr.count("Error: The prompt has") == 1 and "InputError" not in done.stderr


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ([], "--prompt, --file or both"),
        (["--file", "absent.txt"], "absent.txt"),
        (["--prompt", "a", "--rope-parameters", "{yarn"], "not valid JSON"),
        (["--prompt", "a", "--dtype", "bf16"], "Unknown dtype"),
        (["--prompt", "a", "--top-p", "7"], "top_p"),
        (["--prompt", "a", "--colour"], "--colour"),
    ],
)
def test_mistakes_are_named(cli, chatty, args, named):
    status, out, err = cli("generate", "--model", chatty, *args)
    assert (status, out) == (2, "") and named in err


def test_config_file_supplies_options_and_a_flag_wins(cli, chatty, tmp_path):
    config = tmp_path / "a.yaml"
    lines = (
        f"model: {chatty}\nmax-tokens: 3\nignore_eos: true\njson: on\nrope_parameters: {{rope_theta: 1e6}}\n"
    )
    config.write_text(lines)
    args = ["generate", "--config", config, "--prompt", "a"]
    _, out, err = cli(*args)
    assert len(json.loads(out)["token_ids"]) == 3 and "rope_theta=1000000.0" in err
    assert len(json.loads(cli(*args, "--max-tokens", 5)[1])["token_ids"]) == 5
    for extra, named in (("dtyp: float32", "'dtyp'"), ("max_tokens: 4", "twice"), ("seed: 1.5", "--seed")):
        config.write_text(lines + extra)
        status, _, err = cli(*args)
        assert status == 2 and named in err


SHIPPED = {
    "llama-3.1-8b.yaml": (shapes.LLAMA_8B, 131_072),
    "llama-3.3-70b.yaml": (shapes.LLAMA_70B, 131_072),
    "llama-3-8b-1m.yaml": (shapes.LLAMA_1M, 1_048_576),
    "qwen2.5-7b-yarn.yaml": (shapes.QWEN_2, 131_072),
    "smollm2-yarn.yaml": (shapes.SMOL_135M, 16_384),
}


@pytest.mark.parametrize("path", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_shipped_configs_load(path):
    config, limit = SHIPPED[path.name]
    options = configured(EngineOptions(model=""), path)
    assert (
        options.max_model_len == limit <= read_architecture(config, options.rope_parameters).rope.valid_length
    )


def test_help_does_not_import_torch():
    args = [sys.executable, "-X", "importtime", "-m", "ringattn", "generate", "--help"]
    done = subprocess.run(args, capture_output=True, text=True, env=ENVIRONMENT, check=True)
    assert "--rope-parameters" in done.stdout and "typer" in done.stderr and "torch" not in done.stderr


@linux_only
@pytest.mark.parametrize("ending", ["ctrl-c", "rank 0 killed", "rank 2 killed"])
def test_all_ranks_listen_on_loopback_and_end_together(chatty, ending):
    args = [
        "generate",
        "--model",
        chatty,
        "--ranks",
        3,
        "--prompt",
        "a",
        "--max-tokens",
        4000,
        "--ignore-eos",
    ]
    with start(*args, errors="replace") as process:
        process.stdout.read(1)
        workers = children(process)
        assert [listening_addresses(pid) for pid in (process.pid, *workers)] == [{"0100007F"}] * 3
        victim = workers[1] if ending == "rank 2 killed" else process.pid
        os.kill(victim, signal.SIGINT if ending == "ctrl-c" else signal.SIGKILL)
        _, err = process.communicate(timeout=30)
    wait_for(lambda: not any(map(alive, workers)))
    assert process.returncode != 0 and "Traceback" not in err
    assert err.count("Error:") == (ending == "rank 2 killed")
