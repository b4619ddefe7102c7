"""Pretrained models with inputs. As a script, one compiled training step: models.py NAME PRECISION [WAY]."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

NAMES = ("minilm", "distilgpt2", "t5-small", "resnet18", "vit")
DTYPES = ("float32", "bfloat16")
# Its weights are random.
LLAMA = "llama"
PRECISIONS = (*DTYPES, "float16", "autocast")
WAYS = {"inference": {}, "max-autotune": {"mode": "max-autotune"}, "dynamic": {"dynamic": True}}

SENTENCES = [
    "The ferry left the harbour before dawn, and by the time the fog had lifted the passengers could see neither the "
    "town behind them nor the islands that lay ahead.",
    "A compiler may add numbers in another order than the interpreter does, so the last digits of a long sum can "
    "change although nothing at all is wrong with either program.",
]


def load(name, dtype):
    """Returns the model in eval mode, its keyword arguments, and a function from its output to its main tensor."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if name == "resnet18":
        model, inputs, main = _resnet18(), {"images": _images()}, lambda output: output
    elif name == LLAMA:
        sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "vocab_size": 2000}
        config = transformers.LlamaConfig(num_attention_heads=8, num_key_value_heads=2, use_cache=False, **sizes)
        model, inputs = transformers.LlamaForCausalLM(config), {"input_ids": torch.randint(2000, (2, 24))}
        main = lambda output: output.logits  # noqa: E731
    elif name == "vit":
        model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
        inputs, main = {"pixel_values": _images()[:1]}, lambda output: output.logits
    elif name == "minilm":
        repository = "sentence-transformers/all-MiniLM-L6-v2"
        model, inputs = transformers.AutoModel.from_pretrained(repository), _tokens(repository)
        main = lambda output: output.last_hidden_state  # noqa: E731
    elif name in ("distilgpt2", "gpt2"):
        repository = "openai-community/gpt2" if name == "gpt2" else "distilbert/distilgpt2"
        model, inputs = transformers.AutoModelForCausalLM.from_pretrained(repository), _tokens(repository)
        inputs, main = inputs | {"use_cache": False}, lambda output: output.logits
    else:
        repository = "google-t5/t5-small"
        model, inputs = transformers.AutoModelForSeq2SeqLM.from_pretrained(repository), _tokens(repository)
        inputs = inputs | {"decoder_input_ids": inputs["input_ids"].flip(0), "use_cache": False}
        main = lambda output: output.logits  # noqa: E731
    dtype = torch.float32 if dtype == "autocast" else getattr(torch, dtype)
    inputs = {key: value.to(dtype) if key in ("images", "pixel_values") else value for key, value in inputs.items()}
    return model.to(dtype).eval(), inputs, main


def _tokens(repository):
    from transformers import AutoTokenizer

    encoded = AutoTokenizer.from_pretrained(repository)(SENTENCES, truncation=True, max_length=24, return_tensors="pt")
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}


def _images():
    """Smooth blobs with some grain, on the scale of normalised photographs."""
    return F.interpolate(torch.randn(2, 3, 14, 14), size=224, mode="bicubic") + 0.1 * torch.randn(2, 3, 224, 224)


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(projection if stride > 1 else []))

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    """Written out because timm needs torchvision, which has no build for every torch."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(inputs, outputs, outputs // inputs), BasicBlock(outputs, outputs, 1))
            for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, images):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(images))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def _resnet18():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


if __name__ == "__main__":
    name, precision, *way = sys.argv[1:]
    model, inputs, main = load(name, precision)
    torch.set_grad_enabled(way != ["inference"])
    with torch.autocast("cpu", enabled=precision == "autocast"):
        scores = main(torch.compile(model, **WAYS[way[0]] if way else {})(**inputs)).flatten(0, -2).float()
    loss = F.cross_entropy(scores, torch.randint(scores.shape[1], scores.shape[:1]))
    if loss.requires_grad:
        loss.backward()
    print(f"loss {loss.item():.4f}")
