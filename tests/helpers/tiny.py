"""Tiny random checkpoints, and what transformers makes of them."""

import json
from itertools import islice
from pathlib import Path
from random import Random

import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 264
# Small enough that a few dozen tokens take several chunks, both kinds of step, and every rank.
SMALL_STEPS = {"block_size": 2, "chunk_size": 8, "query_threshold": 3, "dtype": "float32", "device": "cpu"}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening | default('') }}{% endif %}"
)


def make_model(folder, family="llama", shard_size="1GB", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.3,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    } | settings
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # norms and biases start at 1 and 0, which would hide their absence
            parameter.data.normal_(1 if "norm" in name else 0, 0.3)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return str(folder)


def add_tokenizer(folder):
    """One token for each byte, so that every character beyond ASCII is split. It adds BOS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    controls = ["<|im_start|>", "<s>", "<|im_end|>"]
    pieces = controls + sorted(pre_tokenizers.ByteLevel.alphabet()) + ["ab", "th", "the", "ĊĊ", "Ġa"]
    merges = [("a", "b"), ("t", "h"), ("th", "e"), ("Ċ", "Ċ"), ("Ġ", "a")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(controls)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return str(folder)


def add_sentencepiece_tokenizer(folder):
    """As Llama 2's, Mistral's and Phi-3's: a few pieces, and byte tokens for all else. Byte n is id n + 3."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "b"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    ).save_pretrained(folder)
    return str(folder)


def add_tokenizer_model(folder):
    """SentencePiece's own file, without a tokenizer.json."""
    from sentencepiece import SentencePieceTrainer

    from ringattn.tools.haystack import village_sentences

    sentences = [*islice(village_sentences(Random(0)), 300), *["aaaaaaaa"] * 300]
    with Path(folder, "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def edit_json(path, **changes):
    """Sets keys; `...` removes one."""
    values = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def random_tokens(count, seed=0):
    random = Random(seed)
    return [random.randrange(3, VOCABULARY) for _ in range(count)]


def oracle(folder, dtype=torch.float32):
    """A fresh model each time, since dynamic scaling keeps state."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def expected_scores(folder, tokens, dtype=torch.float32):
    ids = torch.tensor(tokens)
    logprobs = oracle(folder, dtype)(ids[None]).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0].tolist()


@torch.no_grad()
def expected_greedy(folder, tokens, count, cached=True):
    model, answer, cache = oracle(folder), [], None
    for _ in range(count):
        new = answer[-1:] if cached and answer else tokens + answer
        out = model(torch.tensor([new]), past_key_values=cache, use_cache=cached)
        cache = out.past_key_values if cached else None
        answer.append(int(out.logits[0, -1].argmax()))
    return answer
