"""Checkpoints as people save them give the results of transformers."""

import json
import shutil

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file

from ringattn import LLM, InputError
from ringattn.config.checkpoint import Checkpoint
from tests.helpers.ranks import agreed
from tests.helpers.tiny import SMALL_STEPS, edit_json, expected_scores, make_model, random_tokens

TOKENS = random_tokens(40)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER = "model.layers.1."


def scores(folder, options=None):
    with LLM(folder, **SMALL_STEPS, **options or {}) as llm:
        return llm.score(TOKENS)


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file({name: x.clone() for name, x in change(load_file(path)).items()}, path, {"format": "pt"})


def without(name):
    return lambda tensors: {key: x for key, x in tensors.items() if key != name}


TIED = {"tie_word_embeddings": True}
SAVED = {
    "only the head of a tied model": (TIED, without(EMBEDDING)),
    "a tied matrix twice": (TIED, lambda tensors: tensors | {HEAD: tensors[EMBEDDING]}),
    "a head trained apart": (TIED, dict),
    "the base model alone": (
        TIED | {"architectures": ["LlamaModel"]},
        lambda tensors: {name.removeprefix("model."): x for name, x in without(HEAD)(tensors).items()},
    ),
    "within a wrapper": ({}, lambda tensors: {f"model.{name}": x for name, x in tensors.items()}),
    "with leftovers under like names": (
        {},
        lambda tensors: tensors | {"norm.weight": torch.ones(64), f"model.{HEAD}": tensors[EMBEDDING]},
    ),
    "a finer head than its embedding": (
        TIED,
        lambda tensors: tensors | {EMBEDDING: tensors[HEAD].bfloat16()},
    ),
    "by FSDP": ({"architectures": ["FSDPLlamaForCausalLM"]}, dict),
    "in fp64": ({"dtype": "float64"}, lambda tensors: {name: x.double() for name, x in tensors.items()}),
    "without the keys that have defaults": (
        dict.fromkeys(("head_dim", "rms_norm_eps", "max_position_embeddings", "rope_parameters"), ...),
        dict,
    ),
    "with a partial rotation that Llama does not read": ({"partial_rotary_factor": 0.5}, dict),
    "with keys of other RoPE types": (
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "attn_factor": 0.8, "low_freq_factor": 1.0}},
        dict,
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_what_transformers_loads_whole_gives_its_results(editable, name):
    config, change = SAVED[name]
    edit_json(editable / "config.json", **config)
    edit_tensors(editable, change)
    assert scores(editable) == approx(expected_scores(editable, TOKENS), abs=1e-3)


def test_a_head_trained_apart_is_split_too(editable):
    edit_json(editable / "config.json", **TIED)
    found = agreed(2, scores, editable, {"tensor_parallel": 2})
    assert found == approx(expected_scores(editable, TOKENS), abs=1e-3)


def test_a_tied_matrix_has_one_fingerprint_under_either_name(editable, tmp_path):
    edit_json(editable / "config.json", **TIED)
    edit_tensors(editable, without(HEAD))
    with LLM(editable, **SMALL_STEPS) as llm:
        llm.save_document(llm.add_document(TOKENS), tmp_path / "saved")
    edit_tensors(editable, lambda tensors: without(EMBEDDING)(tensors) | {HEAD: tensors[EMBEDDING]})
    with LLM(editable, **SMALL_STEPS) as llm:
        assert llm.load_document(tmp_path / "saved").tokens == len(TOKENS)


def test_the_single_file_wins_over_an_index_and_config_json_over_both(editable, tmp_path):
    older = make_model(tmp_path / "older", shard_size="100KB", initializer_range=0.1)
    expected = expected_scores(editable, TOKENS)
    shutil.copy(f"{older}/model.safetensors.index.json", editable)
    assert scores(editable) == approx(expected, abs=1e-3)
    for shard in (tmp_path / "older").glob("model-*"):
        shutil.copy(shard, editable)
    assert scores(editable) == approx(expected, abs=1e-3)
    edit_json(editable / "config.json", transformers_weights="model.safetensors.index.json")
    assert scores(editable) == approx(expected_scores(older, TOKENS), abs=1e-3)


def test_an_empty_generation_config_is_left_out(editable, caplog):
    (editable / "generation_config.json").write_text("")
    assert scores(editable) == approx(expected_scores(editable, TOKENS), abs=1e-3)
    assert "generation_config.json as JSON" in caplog.text


def test_phi3_has_an_original_length_of_its_own(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    make_model(tmp_path, "phi3", max_position_embeddings=8192)
    inner = rope | {"original_max_position_embeddings": 16}
    edit_json(tmp_path / "config.json", rope_parameters=inner, original_max_position_embeddings=...)
    assert scores(tmp_path) == approx(expected_scores(tmp_path, TOKENS), abs=1e-3)


def test_harmless_tensors_are_logged(editable, caplog):
    expected = expected_scores(editable, TOKENS)
    extra = {
        "v_head.summary.weight": torch.ones(1, 64),
        f"{LAYER}self_attn.rotary_emb.inv_freq": torch.ones(8),
        f"{LAYER}self_attn.o_proj.bias": torch.zeros(64),
        "model.layers.10.eh_proj.weight": torch.ones(2),
    }
    edit_tensors(editable, lambda tensors: tensors | extra)
    assert scores(editable) == approx(expected, abs=1e-3)
    assert all(name in caplog.text for name in extra)


@pytest.mark.parametrize(
    "name",
    [f"{LAYER}self_attn.o_proj.bias", f"{LAYER}self_attn.q_norm.weight", "lm_head.bias", "model.norm.bias"],
)
def test_a_tensor_that_would_change_the_result_is_refused(editable, name):
    edit_tensors(editable, lambda tensors: tensors | {name: torch.ones(64)})
    with pytest.raises(InputError, match=f"{name} that config.json does not explain"):
        LLM(editable)


def test_offline_the_cache_may_lack_optional_files(llama, tmp_path, monkeypatch, caplog):
    repository, commit = tmp_path / "models--some--model", "1" * 40
    snapshot = shutil.copytree(llama, repository / "snapshots" / commit)
    names = [path.name for path in snapshot.iterdir()] + ["original/params.json", "special_tokens_map.json"]
    tree = {"format_version": 1, "files": {name: {"size": 1, "blob_id": commit} for name in names}}
    for name, content in (("refs/main", commit), (f"trees/{commit}.json", json.dumps(tree))):
        (repository / name).parent.mkdir()
        (repository / name).write_text(content)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert scores("some/model") == approx(expected_scores(llama, TOKENS), abs=1e-3)
    assert "special_tokens_map.json" in caplog.text and "params.json" not in caplog.text
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(InputError, match="the hub did not give it"):
        Checkpoint("some/model").weight_files()
