"""Trains a pretrained model for 50 steps, with dropout or batch statistics, and writes a hash of its weights."""

import hashlib
import json
import sys
from pathlib import Path

import models
import torch
import torch.nn.functional as F

torch.set_num_threads(1)
model, inputs, main = models.load(sys.argv[1], "float32")
fast, optimizer = torch.compile(model.train()), torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
for _ in range(50):
    if "images" in inputs:
        loss = F.cross_entropy(fast(torch.randn(4, 3, 64, 64)), torch.randint(1000, (4,)))
    else:
        loss = fast(**inputs, labels=inputs["input_ids"]).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
digest = hashlib.sha256()
for tensor in model.state_dict().values():
    digest.update(tensor.contiguous().numpy())
Path("result.json").write_text(json.dumps({"weights": digest.hexdigest(), "loss": loss.item()}))
