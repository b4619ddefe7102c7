import os

import pytest
import torch

from torchverdict.compat.training import autograd

# An internal failure normally becomes an inconclusive verdict. Here it should fail the test with its traceback.
os.environ["TORCHVERDICT_DEBUG"] = "1"
# Tests start hundreds of processes, side by side. Each would probe the processor, and spin while its threads wait.
os.environ |= {"TORCHINDUCTOR_VEC_ISA_OK": "1", "GOMP_SPINCOUNT": "2000"}
pytest.register_assert_rewrite("support")
# As the process in which `analyze` works does. Some tests do that work here, and fork.
autograd.start_without_threads()


@pytest.fixture(autouse=True, scope="session")
def own_secret_store(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def rounding_processor(monkeypatch):
    """One that uses TF32 and bfloat16 matmuls wherever they are allowed, which few do."""
    monkeypatch.setattr("torchverdict.compat.runtime.settings._is_used", lambda *_: True)


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch._dynamo.reset()
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True
    for flags in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv):
        flags.fp32_precision = "none"
