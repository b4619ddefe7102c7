"""Whatever Inductor generates code for, the judge of kernels can both clear and accuse."""

import fnmatch

import torch
from torch._inductor import compile_fx, lowering  # noqa: F401  (importing compile_fx registers the templates)

from torchverdict.compat.runtime import dispatch
from torchverdict.judge.kernels.bounds.rules import may_be_bounded
from torchverdict.judge.kernels.estimates import may_be_estimated
from torchverdict.operators.table import rule_of

# Patterns of names, by the reason why a kernel that holds one cannot be both cleared and accused from bounds.
EXCEPTIONS = {
    "is a library call that draws, and is made again from the generator's state": """aten.bernoulli* aten.native_dropout
    aten.rand aten.randn aten.randint""",
    "draws a seed, for which any value is right": "prims.inductor_seed*",
    "draws as eager mode does on a GPU, for `functionalize_rng_ops`": "rngprims.*",
    "talks to other ranks, which must not happen twice": "_c10d_functional.* _dtensor.* symm_mem.* fsdp.*",
    "is a library's or a template's product of packed, sparse or 8-bit operands": """mkl.* mkldnn.* onednn.*
    aten.mkldnn_rnn_layer aten._weight_int*pack_mm* aten._scaled*mm* aten._grouped_mm aten._sparse_semi*""",
    "is a library call, although not registered as one": "aten.convolution_backward aten._to_dense",
    "is a constant, which no kernel computes": "aten._efficientzerotensor",
    "is outside aten and prims, and so counts as a custom operator": "quantized_decomposed.* _inductor_test.*",
    "changes a tensor's storage or flags, and not its values": """aten.set_ aten.resize aten._neg_view
    aten.shallow_copy_data_ inductor.resize_storage_bytes_""",
    "works on jagged tensors, which are not recorded": "aten._*jagged*",
    "depends on the bits of its own dtype": "aten.nextafter prims.nextafter prims.inductor_cvt_e8m0_rceil",
    "may pick any of the most frequent values": "aten.mode",
    "is for tests, or only orders effects": "aten._foobar prims._make_token aten._functional_assert_async",
}
PATTERNS = " ".join(EXCEPTIONS.values()).split()


def lowered_operators():
    """Composite operators and `out=` forms never reach a lowering, and those that give no tensor store nothing."""
    for op, lower in lowering.lowerings.items():
        if not isinstance(op, dispatch.Operator) or not torch._C._dispatch_has_kernel(op.name()):
            continue
        # `fallbacks` also lists what is a library call on only some devices.
        is_library_call = op in lowering.fallbacks and "fallback_handler" in lower.__qualname__
        gives_tensors = dispatch.declared_writes(op) or any("Tensor" in str(each.type) for each in op._schema.returns)
        is_composite = dispatch.is_composite(op) and not dispatch.is_loop(op)
        if gives_tensors and not (is_library_call or is_composite or dispatch.output_arguments(op)):
            yield op


def can_be_judged(op):
    return dispatch.is_pytorchs(op) and (rule_of(op).draws_from_seed or (may_be_estimated(op) and may_be_bounded(op)))


def test_every_lowered_operator_can_be_cleared_and_accused():
    operators = list(lowered_operators())
    names = {str(op.overloadpacket) for op in operators if not can_be_judged(op)}
    assert len(operators) > 400
    assert sorted(name for name in names if not any(fnmatch.fnmatchcase(name, each) for each in PATTERNS)) == []


def test_no_exception_is_made_for_what_can_be_judged():
    names = {str(op.overloadpacket) for op in lowered_operators() if can_be_judged(op)}
    assert [name for each in PATTERNS for name in fnmatch.filter(names, each)] == []
