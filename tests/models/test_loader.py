import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from ringattn import LLM, InputError, RequestError
from tests.helpers.tiny import edit_json

NAME = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma3"}, "gemma3"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_unimplemented_configs_are_refused_before_the_weights(editable, change, named):
    edit_json(editable / "config.json", **change)
    (editable / "model.safetensors").unlink()
    with pytest.raises(InputError, match=named):
        LLM(editable)


@pytest.mark.parametrize(
    "change",
    [
        {NAME: None},
        {NAME: torch.zeros(96, 63)},
        {NAME: torch.zeros(96, 64, dtype=torch.int8)},
        {f"{NAME}_scale": torch.ones(1)},
    ],
)
def test_bad_tensors_are_named(editable, change):
    tensors = load_file(editable / "model.safetensors") | change
    save_file(
        {name: x.clone() for name, x in tensors.items() if x is not None}, editable / "model.safetensors"
    )
    with pytest.raises(InputError, match=re.escape(NAME)):
        LLM(editable)


def test_a_truncated_file_is_named_with_its_tensor(editable):
    path = editable / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model.safetensors is truncated at the tensor model.norm.weight"):
        LLM(editable)


def test_pickles_are_never_loaded_and_dummy_weights_need_no_file(editable):
    (editable / "model.safetensors").rename(editable / "pytorch_model.bin")
    with pytest.raises(InputError, match="never pickles"):
        LLM(editable)
    with LLM(editable, load_format="dummy") as llm:
        assert len(llm.generate([5, 6], max_tokens=3, ignore_eos=True).token_ids) == 3


def test_weights_that_overflow_are_reported(editable):
    tensors = load_file(editable / "model.safetensors")
    save_file({name: x * 1e4 for name, x in tensors.items()}, editable / "model.safetensors")
    with LLM(editable, dtype="float16") as llm, pytest.raises(RequestError, match="not finite"):
        llm.generate([5, 6, 7])
