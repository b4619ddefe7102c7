import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(42)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.picture = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten())
        self.words, self.widen = nn.Embedding(1000, 128), nn.Linear(128, 1024)
        self.weights = nn.ParameterList(torch.randn(256, 1024) for _ in range(4))
        self.biases = nn.ParameterList(torch.randn(256) for _ in range(4))
        self.classify = nn.Linear(256, 10)

    def forward(self, image, ids):
        shared = self.picture(image) + self.widen(self.words(ids).mean(dim=1))
        heads = [F.linear(shared, w, b).relu() for w, b in zip(self.weights, self.biases, strict=False)]
        return self.classify(sum(heads))


model = TwoTowers().eval()
image, ids = torch.randn(4, 3, 32, 32), torch.randint(0, 1000, (4, 16))

with torch.no_grad():
    torch.testing.assert_close(torch.compile(model)(image, ids), model(image, ids), rtol=0, atol=0)
