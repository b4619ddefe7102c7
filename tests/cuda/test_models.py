"""A training step of whole architectures, with random weights and dropout, as people run them on a GPU."""

import pytest
import torch
from support import needs_real_gpu

import torchverdict

pytestmark = needs_real_gpu

SMALL = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 512}


def built(name):
    import transformers as hf

    ids = torch.randint(1000, (4, 77), device="cuda")
    text = {"input_ids": ids, "labels": ids}
    pictures = {"pixel_values": torch.randn(8, 3, 64, 64, device="cuda"), "labels": ids[0, :8] % 2}
    if name == "gpt2":
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=1000, n_embd=256, n_layer=2, n_head=4, use_cache=False)
        ), text
    if name == "llama":
        return hf.LlamaForCausalLM(
            hf.LlamaConfig(vocab_size=1000, num_key_value_heads=2, use_cache=False, **SMALL)
        ), text
    if name == "bert":
        padding = torch.arange(77, device="cuda") < torch.tensor([[77], [60], [40], [9]], device="cuda")
        return hf.BertForMaskedLM(hf.BertConfig(vocab_size=1000, **SMALL)), text | {"attention_mask": padding}
    if name == "vit":
        return hf.ViTForImageClassification(hf.ViTConfig(image_size=64, patch_size=8, **SMALL)), pictures
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1], "layer_type": "basic"}
    return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes)), pictures


@pytest.mark.parametrize("precision", ["autocast", "bfloat16", "tf32"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit", "resnet"])
def test_a_training_step_is_harmless(name, precision):
    torch.set_float32_matmul_precision("high")
    model, inputs = built(name)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    inputs = {key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()}
    fast = torch.compile(model.to("cuda", dtype).train())
    with torchverdict.watch() as session:
        with torch.autocast("cuda", torch.float16, enabled=precision == "autocast"):
            loss = fast(**inputs).loss
        (loss * 1024).backward()
    print(session)
    assert (session.verdict.harmless, session.report.total("gradients_checked")) == (True, 1), str(session)
