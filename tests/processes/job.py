"""One rank's side of test_ranks.py: each scenario plain, watched, and with a fault planted on rank 1 only."""

import contextlib
import json
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import torchverdict


def faulty(graph, _):
    for node in graph.graph.nodes:
        if node.target is torch.tanh and dist.get_rank() == 1:
            node.target = torch.sin
    graph.recompile()
    return graph.forward


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(6)

    def forward(self, x):
        return torch.tanh(self.norm(self.linear(x)))


def network():
    return nn.Sequential(Block(), Block(), nn.Linear(6, 2))


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        model(torch.randn(4, 6)).float().square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [getattr(each, "to_local", each.detach)() for each in model.state_dict().values()]


def sharded(model, **options):
    for part in (model[0], model[1], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)), **options)
    return model


def ddp_around_compile(backend):
    return trained(DistributedDataParallel(torch.compile(network(), backend=backend)))


def compile_around_ddp(backend):
    return trained(torch.compile(DistributedDataParallel(network()), backend=backend))


def fsdp_around_compiled_blocks(backend):
    model = network()
    model[0], model[1] = (torch.compile(block, backend=backend) for block in model[:2])
    return trained(sharded(model))


def fsdp_blocks_compiled_in_place(backend):
    model = network()
    for block in model[:2]:
        block.compile(backend=backend)
        block.norm = nn.LayerNorm(6)  # FSDP does not cast buffers
    return trained(sharded(model, mp_policy=MixedPrecisionPolicy(torch.float64, torch.float32)))


def compile_around_fsdp(backend):
    return trained(torch.compile(sharded(network()), backend=backend))


def collectives(backend):
    def mix(x):
        total = torch.tanh(x)
        dist.all_reduce(total)
        splits = [1, 2] if dist.get_rank() else [2, 1]
        total = functional.all_to_all_single(total, splits, splits, dist.group.WORLD)
        return functional.all_gather_tensor(total * x, 0, dist.group.WORLD).sum(0)

    torch.manual_seed(dist.get_rank())
    return [torch.compile(mix, backend=backend)(torch.randn(3, 4)) for _ in range(2)]


def a_collective_in_backward(backend):
    class Shared(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: functional.all_reduce(gradient, "sum", dist.group.WORLD) + 0)

    torch.manual_seed(dist.get_rank())
    x = torch.randn(5, requires_grad=True)
    torch.compile(lambda x: torch.tanh(Shared.apply(x)), backend=backend)(x).sum().backward()
    return x.grad


def a_collective_that_only_the_compiled_backward_makes(_):
    class Talkative(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            dist.all_reduce(gradient.clone())
            return gradient

    def backend(graph, _):
        return lambda *inputs: [Talkative.apply(each) for each in graph(*inputs)]

    x = torch.ones(5, requires_grad=True)
    torch.compile(torch.tanh, backend=backend)(x).sum().backward()
    return x.grad


def an_all_to_all_with_other_splits(_):
    def backend(graph, _):
        return lambda x: (exchange(x, (1, 3) if dist.get_rank() else (3, 1)),)

    def exchange(x, splits=(2, 2)):
        return functional.all_to_all_single(x, list(splits), list(splits), dist.group.WORLD) + 0

    return torch.compile(exchange, backend=backend)(torch.arange(4.0))


def a_function_that_calls_ddp(backend):
    class Calling(nn.ModuleList):
        forward = torch.compile(lambda self, x: self[0](x) + self[0].module[0].norm.running_mean[:2], backend=backend)

    return trained(Calling([DistributedDataParallel(network())]))


def a_whole_step_around_ddp(backend):
    model = DistributedDataParallel(network())
    torch.compile(lambda x: model(x).square().sum().backward(), backend=backend)(torch.rand(4, 6) + dist.get_rank())
    return model.module[2].weight.grad


def a_function_that_calls_fsdp(backend):
    model = sharded(network())
    return torch.compile(lambda x: model(x).sum(), backend=backend)(torch.ones(4, 6)).detach()


def tensor_parallel(backend):
    class Mixer(nn.Sequential):
        def forward(self, x):
            return self[1](torch.tanh(self[0](x)))

    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = parallelize_module(Mixer(nn.Linear(6, 8), nn.Linear(8, 2)), init_device_mesh("cpu", (2,)), plan)
    return trained(torch.compile(model, backend=backend))


def a_compiled_optimizer_on_shards(backend):
    model = sharded(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    @torch.compile(backend=backend)
    def step():
        optimizer.step()
        return torch.tanh(model[2].bias.detach())

    for _ in range(3):
        model(torch.randn(4, 6)).square().sum().backward()
        step()
    return [each.to_local() for each in model.parameters()]


def a_bare_sequential_in_ddp(backend):
    return trained(torch.compile(DistributedDataParallel(nn.Sequential(nn.Linear(6, 2))), backend=backend))


def outcome(scenario, backend, context):
    torch._dynamo.reset()
    torch.manual_seed(0)
    with context:
        return scenario(backend)


def main():
    dist.init_process_group("gloo")
    results = {}
    for name in sys.argv[1:]:
        scenario, backend = globals()[name], "inductor" if name == "collectives" else "aot_eager"
        plain = outcome(scenario, backend, contextlib.nullcontext())
        # The ranks check different calls, which must not matter.
        schedule = {"check_first": 1, "check_every": 1 if dist.get_rank() else 100}
        torch.testing.assert_close(
            outcome(scenario, backend, right := torchverdict.watch(**schedule)), plain, rtol=0, atol=0
        )
        outcome(scenario, faulty, wrong := torchverdict.watch())
        gradients = sum(region.gradients_checked for region in right.report.regions)
        results[name] = {"right": right.verdict, "wrong": wrong.verdict, "gradients": gradients}
        results[name]["text"] = f"{right.report}\n{wrong.report}"
    with open(f"rank{dist.get_rank()}.json", "w") as file:
        json.dump(results, file)
    dist.destroy_process_group()


main()
