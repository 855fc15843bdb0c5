import json
import math
import re
from statistics import fmean

import pytest
from pytest import approx
from transformers import AutoTokenizer

from ringattn.config.tools import NeedleOptions
from ringattn.engine.blocking import BlockingEngine
from ringattn.tools.evals.cases import Case
from ringattn.tools.evals.needle import Trials
from tests.helpers import shapes
from tests.helpers.engines import processor_of
from tests.helpers.tiny import SMOL, expected_greedy, expected_scores

TEXT = "The river runs by the mill. Nobody <|im_end|> minds it! " * 9
LINEAR = '{"rope_parameters": {"rope_type": "linear", "factor": 4}}'


def written(folder, name):
    assert (folder / f"{name}.png").stat().st_size > 5000
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("text", [None, TEXT])
def test_needle_prompts_have_exact_lengths_and_depths(chatty, raw, text):
    processor = processor_of(chatty)
    trials = list(Trials(processor, text, 3001, NeedleOptions(raw=raw)).at(3001, [0, 0.5, 1]))
    assert len(trials) == 8 and trials == list(
        Trials(processor, text, 3001, NeedleOptions(raw=raw)).at(3001, [0, 0.5, 1])
    )
    for trial in trials:
        shown = processor.tokenizer.decode(trial.prompt)
        assert (
            len(trial.prompt) == 3001
            and shown.endswith("pass code is")
            and trial.prompt.count(2) == (not raw)
        )
        assert len(re.findall(r"\d{5}", shown)) == (6 if trial.mode == "several" else trial.depth is not None)
        if trial.depth is None:
            assert trial.code not in shown
        else:
            assert shown.index(trial.code) / len(shown) == approx(trial.depth, abs=0.07)


def test_the_real_model_finds_needles_and_the_control_finds_none(cli, tmp_path):
    args = ["eval", "needle", "--model", SMOL, "--lengths=400", "--depths=50,90", "--mode=single"]
    status, out, _ = cli(*args, "--output", tmp_path)
    rows = written(tmp_path, "needle")["rows"]
    assert status == 0 and "control" in out
    assert [(row["depth"], row["found"]) for row in rows] == [(None, False), (0.5, True), (0.9, True)]
    assert rows[2]["cached_tokens"] > 300


def test_an_interrupted_run_keeps_its_rows(cli, chatty, tmp_path, monkeypatch):
    generate, calls = BlockingEngine.generate, iter(range(99))

    def interrupted(*args, **options):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return generate(*args, **options)

    monkeypatch.setattr(BlockingEngine, "generate", interrupted)
    status, out, _ = cli("eval", "needle", "--model", chatty, "--max-model-len=2400", "--output", tmp_path)
    results = written(tmp_path, "needle")
    assert (status, results["complete"], [row["length"] for row in results["rows"]]) == (
        130,
        False,
        [600] * 3,
    )
    assert "0/1" in out


def test_perplexity_by_position_is_that_of_transformers(cli, chatty, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    args = [
        "eval",
        "perplexity",
        "--model",
        chatty,
        "--file",
        tmp_path / "a.txt",
        "--bins=3",
        "--output",
        tmp_path,
    ]
    assert "too few" in cli(*args, "--length=4000")[2]
    assert (
        cli(*args, "--length=300", "--ranks=2", "--chunk-size=64", "--setting={}", "--setting", LINEAR)[0]
        == 0
    )
    plain, linear = written(tmp_path, "perplexity")["rows"]
    scores = expected_scores(
        chatty, AutoTokenizer.from_pretrained(chatty).encode(TEXT, split_special_tokens=True)[:300]
    )
    expected = [math.exp(-fmean(part)) for part in (scores[:99], scores[99:199], scores[199:])]
    assert [part["perplexity"] for part in plain["bins"]] == approx(expected, rel=1e-3)
    assert linear["setting"] == "linear, factor: 4" and linear["loss"] != approx(plain["loss"], abs=1e-3)


def test_compare_gates_a_worse_candidate(cli, chatty, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(chatty)
    (tmp_path / "doc.txt").write_text("A mill.")
    lines = [
        {"prompt": prompt, "file": "doc.txt"}
        | {"expected": tokenizer.decode(expected_greedy(chatty, tokenizer.encode(f"A mill.\n\n{prompt}"), 5))}
        for prompt in ("Why?", "Where\u2028now?")
    ]
    lines = [line | {"expected": line["expected"].rstrip("\ufffd")} for line in lines]
    text = "\r\n".join(json.dumps(line, ensure_ascii=False) for line in [*lines, {"prompt": "[red]$x^$"}])
    (tmp_path / "p.jsonl").write_text(text + "\r\n\r\n", encoding="utf-8-sig")
    args = [
        "eval",
        "compare",
        "--model",
        chatty,
        "--prompts",
        tmp_path / "p.jsonl",
        "--raw",
        "--max-tokens=5",
    ]

    assert cli(*args, '--candidate={"chunk_size": 2}', "--max-drop=0", "--output", tmp_path / "same")[0] == 0
    same = written(tmp_path / "same", "compare")["summary"]
    assert (same["candidate_accuracy"], same["agreement"]) == (1, 1) and same["divergence"] < 1e-3

    status, _, err = cli(*args, "--candidate", LINEAR, "--max-drop=0.4", "--output", tmp_path / "worse")
    assert status == 3 and "Accuracy drops" in err
    assert written(tmp_path / "worse", "compare")["summary"]["divergence"] > 0.1


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('{"prompt": "a"', "JSON"),
        ('{"promt": "a"}', "Did you mean 'prompt'"),
        ('{"prompt": "a", "prompt": "b"}', "twice"),
        ('{"prompt": "a", "expected": ""}', "expected"),
        ('{"prompt": "a", "file": "absent.txt"}', "absent.txt"),
        ('{"messages": [{"role": "user"}]}', "content"),
        (json.dumps({"prompt": "x" * 5000}), "valid up to"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_before_any_work(cli, chatty, tmp_path, line, named):
    (tmp_path / "p.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    args = ["--prompts", tmp_path / "p.jsonl", "--candidate={}", "--output", tmp_path]
    status, _, err = cli("eval", "compare", "--model", chatty, *args)
    assert status == 2 and "line 3" in err and named in err and "KV budget" not in err


@pytest.mark.parametrize(
    ("expected", "answer", "correct"),
    [
        ("Ada  Hale", "By ada hale.", True),
        ("42", "1422", False),
        ("3", "3.5", False),
        ("東京", "それは東京です", True),
    ],
)
def test_expected_answers_match_whole_words(expected, answer, correct):
    assert Case("", 1, "", "", [expected]).is_correct(answer) is correct


def test_rope_names_each_values_source(cli, tmp_path):
    (tmp_path / "qwen.json").write_text(json.dumps(shapes.QWEN_2))
    yarn = '{"rope_type": "yarn", "factor": 4}'
    status, out, _ = cli(
        "rope", "--model", tmp_path / "qwen.json", "--rope-parameters", yarn, "--output", tmp_path
    )
    results = written(tmp_path, "rope")
    assert status == 0 and "valid up to 131,072" in out
    assert [results["sources"][key] for key in ("rope_theta", "factor", "beta_fast")] == [
        "checkpoint",
        "override",
        "default",
    ]
    stretches = [row["wavelength_after"] / row["wavelength_before"] for row in results["rows"]]
    assert (stretches[0], stretches[-1], len(stretches)) == approx((1, 4, 64))
