"""A bfloat16 training step with dropout of each of 13 small architectures: as it is, and with a faulty lowering."""

import argparse
import contextlib
import sys
import time
from unittest import mock

import torch
import transformers
from torch._inductor import config, lowering

import torchverdict

aten = torch.ops.aten
FAULT = 1.001
VOCABULARY, DROPOUT = 256, 0.1
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": VOCABULARY}
DECODER = TEXT | {"num_key_value_heads": 2, "attention_dropout": DROPOUT, "use_cache": False}
LIKE_BART = {
    **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 1), ("ffn_dim", 128))},
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "d_model": 64,
    "vocab_size": VOCABULARY,
    "dropout": DROPOUT,
    "use_cache": False,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tokens(length=16):
    ids = torch.randint(3, VOCABULARY, (2, length))
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32).bfloat16(), "labels": torch.tensor([0, 1])}


def spectrograms():
    return {"input_features": torch.randn(2, 16, 32).bfloat16(), "labels": tokens()["labels"]}


def waves():
    return {"input_values": torch.randn(2, 400).bfloat16(), "labels": torch.tensor([0, 1])}


# The class, its settings, and its inputs. Those whose settings name no dropout have it by default, except Mamba.
ARCHITECTURES = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 1, "n_head": 4, "vocab_size": VOCABULARY}, tokens),
    "bert": ("BertForMaskedLM", TEXT, tokens),
    "llama": ("LlamaForCausalLM", DECODER, tokens),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"head_dim": 16}, tokens),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 1, "num_heads": 4, "vocab_size": VOCABULARY}
        | {"decoder_start_token_id": 0, "use_cache": False},
        tokens,
    ),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}, tokens),
    "mamba": (
        "MambaForCausalLM",
        {"hidden_size": 32, "state_size": 4, "num_hidden_layers": 1, "vocab_size": VOCABULARY, "use_cache": False},
        lambda: tokens(4),
    ),
    "jamba": (
        "JambaForCausalLM",
        DECODER
        | {"hidden_size": 32, "num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
        | {"mamba_d_state": 4, "use_mamba_kernels": False},
        lambda: tokens(4),
    ),
    "vit": (
        "ViTForImageClassification",
        SIZES | {"image_size": 32, "patch_size": 8, "hidden_dropout_prob": DROPOUT},
        images,
    ),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 32, "depths": [2], "num_heads": [2], "window_size": 4}
        | {"hidden_dropout_prob": DROPOUT},
        images,
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1], "drop_path_rate": DROPOUT},
        images,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        LIKE_BART | {"num_mel_bins": 16, "max_source_positions": 16, "max_target_positions": 16},
        spectrograms,
    ),
    "wav2vec2": (
        "Wav2Vec2ForSequenceClassification",
        SIZES
        | {"conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2], "num_conv_pos_embeddings": 16}
        | {"num_conv_pos_embedding_groups": 2, "apply_spec_augment": False},
        waves,
    ),
}


@contextlib.contextmanager
def faulty_lowering():
    """Scales `rsqrt`, which every one of these models has in its normalisations."""
    right = lowering.lowerings[aten.rsqrt.default]
    with mock.patch.dict(lowering.lowerings, {aten.rsqrt.default: lambda x: lowering.mul(right(x), FAULT)}):
        yield


def training_step(name):
    """Returns the report on one step."""
    class_name, settings, make_inputs = ARCHITECTURES[name]
    torch._dynamo.reset()
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**settings)).bfloat16().train()
    # A planted fault is in no cache key.
    no_cache = config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False)
    with no_cache[0], no_cache[1], torchverdict.watch() as session:
        torch.compile(model)(**make_inputs()).loss.backward()
    return session.report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), metavar="NAME")
    parser.add_argument("--no-fault", action="store_true", help="leave out the run with the faulty lowering")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    failed = []
    for name in options.names:
        start, report = time.perf_counter(), training_step(name)
        by_allowance = [each for each in report.findings if each.resolution]
        is_right = report.verdict.harmless and not by_allowance
        line = f"{name:10}{report.verdict:13}{len(by_allowance)} findings left to the allowance"
        if not options.no_fault:
            with faulty_lowering():
                faulty = training_step(name).verdict
            is_right, line = is_right and faulty == "bug", f"{line}; with the fault: {faulty}"
        print(f"{line}  ({time.perf_counter() - start:.0f} s)", flush=True)
        if not is_right:
            print(report.details)
            failed.append(name)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
