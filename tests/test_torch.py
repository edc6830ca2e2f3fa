"""mmtune.matmul, and the layers over it, against torch itself."""

import gc
import operator

import pytest
import torch
import torch.utils.checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st

import mmtune

pytestmark = pytest.mark.device
WHERE = ("torch", "strided", "host", "host tiled", "row-major", "tiled")


@pytest.fixture
def default_device(ttnn, device, shadow):
    ttnn.SetDefaultDevice(device)
    yield
    ttnn.SetDefaultDevice(None)


def put(ttnn, device, tensor, where):
    if where in ("torch", "strided") or not tensor.numel():
        return torch.stack([tensor, tensor], -1)[..., 0] if where == "strided" else tensor
    layout = ttnn.TILE_LAYOUT if "tiled" in where else ttnn.ROW_MAJOR_LAYOUT
    return ttnn.from_torch(tensor, ttnn.float32, layout=layout, device=None if "host" in where else device)


def read(shadow, result):
    return result if isinstance(result, torch.Tensor) else shadow.chips(result)[0]


@st.composite
def shapes(draw):
    size = st.sampled_from([1, 1, 2, 3, 5, 32, 33, 64, 0])
    M, K, N = draw(size), draw(size), draw(size)
    batch = draw(st.lists(st.sampled_from([1, 2, 2, 3, 3, 3, 3, 0]), max_size=4))
    a, b = ([n if draw(st.booleans()) else 1 for n in batch][draw(st.integers(0, 1)) :] for _ in "ab")
    a, b = draw(st.sampled_from([[K], *[[*a, M, K]] * 4])), draw(st.sampled_from([[K], *[[*b, K, N]] * 4]))
    if draw(st.integers(0, 9)) == 0:
        a[draw(st.integers(0, len(a) - 1))] += 3
    return a, b


def test_any_shapes_anywhere(ttnn, device, shadow):
    @settings(max_examples=150)
    @given(shapes(), st.sampled_from(WHERE), st.sampled_from(WHERE))
    def check(sizes, a_where, b_where):
        a, b = map(torch.randn, sizes)
        x, w = put(ttnn, device, a, a_where), put(ttnn, device, b, b_where)
        try:
            expected = a @ b
        except RuntimeError:
            with pytest.raises(RuntimeError):
                mmtune.matmul(x, w, device=device)
            return
        on_device = all(isinstance(t, ttnn.Tensor) and t.device() is not None for t in (x, w))
        for keywords in [{}, {}] if on_device else [{"device": device}]:  # a repeated call takes a shorter way
            with shadow.briefly():
                result = mmtune.matmul(input=x, other=w, **keywords)
                torch.testing.assert_close(read(shadow, result), expected, atol=1e-4, rtol=1e-4)
        assert isinstance(result, torch.Tensor) == (isinstance(x, torch.Tensor) and isinstance(w, torch.Tensor))
        assert all(t.is_allocated() for t in (x, w) if isinstance(t, ttnn.Tensor))

    check()


def test_torchs_own_samples(ttnn, device, shadow):
    from torch.testing._internal.common_methods_invocations import op_db

    samples = list(next(op for op in op_db if op.name == "matmul").sample_inputs("cpu", torch.float32))
    assert len(samples) > 10
    for sample in samples:
        expected = torch.matmul(sample.input, *sample.args)
        torch.testing.assert_close(
            mmtune.matmul(sample.input, *sample.args, device=device), expected, atol=1e-3, rtol=1e-4
        )


def test_every_route_for_a_broadcast(ttnn, device, shadow):
    from mmtune import api
    from mmtune.plan import planner
    from mmtune.runtime.call import Runnable

    for sizes, routes, repeats in (
        (([40, 64], [3, 64, 96]), 2, 0),
        (([2, 3, 32, 64], [2, 1, 64, 8]), 1, 0),
        (([2, 1, 8, 64], [1, 3, 64, 8]), 1, 2),
    ):
        a, b = map(torch.randn, sizes)
        x, w = (put(ttnn, device, t, "tiled") for t in (a, b))
        call, _ = api.planned(x, w)
        plans = planner.plans(call.request)
        assert len(plans) == routes
        for each in plans:
            out = Runnable(call.request, each).run(x, w, None, device, keep=False)
            torch.testing.assert_close(read(shadow, out), a @ b, atol=1e-4, rtol=1e-4)
            route = each.strategy.route
            assert route.a.is_repeated + route.b.is_repeated == repeats


def test_out_dtypes_and_errors(ttnn, device, shadow):
    a, b = torch.randn(5, 8), torch.randn(8, 8)
    out = torch.empty(0)
    assert mmtune.matmul(a, b, out=out, device=device) is out
    torch.testing.assert_close(out, a @ b)
    x = put(ttnn, device, a, "tiled")
    assert mmtune.matmul(x, b, out=x) is x
    torch.testing.assert_close(read(shadow, x), a @ b)
    for dtype in (torch.float16, torch.float64, torch.bfloat16):
        torch.testing.assert_close(
            mmtune.matmul(a.to(dtype), b.to(dtype), device=device), a.to(dtype) @ b.to(dtype), atol=0.05, rtol=0.01
        )
    torch.testing.assert_close(
        mmtune.linear(a[:, :0], b[:, :0], b[0], activation="relu", device=device), b[0].relu().expand(5, 8)
    )
    ttnn.deallocate(freed := put(ttnn, device, a, "tiled"))
    for error, words, call in (
        (TypeError, "int64", lambda: mmtune.matmul(a.long(), b.long(), device=device)),
        (TypeError, "complex", lambda: mmtune.matmul(a.cfloat(), b.cfloat(), device=device)),
        (TypeError, "to_dense", lambda: mmtune.matmul(a.to_sparse(), b, device=device)),
        (TypeError, "ndarray", lambda: mmtune.matmul(a.numpy(), b, device=device)),
        (RuntimeError, "same dtype", lambda: mmtune.matmul(a, b.double(), device=device)),
        (RuntimeError, "at least 1D", lambda: mmtune.matmul(a[0, 0], b, device=device)),
        (RuntimeError, "resized", lambda: mmtune.matmul(b, x, transpose_b=True, out=x)),
        (RuntimeError, "bias", lambda: mmtune.linear(x, b, a[:, 0])),
        (RuntimeError, "deallocated", lambda: mmtune.matmul(freed, b, device=device)),
        (RuntimeError, "deallocated", lambda: mmtune.einsum("ij->ji", freed)),
        (TypeError, "must be a name", lambda: mmtune.matmul(x, b, activation=torch.relu)),
        (TypeError, "core_grid= must", lambda: mmtune.matmul(x, b, core_grid="8 by 4")),
        (TypeError, "KernelConfig", lambda: mmtune.matmul(x, b, compute_kernel_config=ttnn.MathFidelity.LoFi)),
        (ValueError, "typecast", lambda: mmtune.linear(a, x, weight_dtype=ttnn.bfloat8_b)),
        (ValueError, "no bias=", lambda: mmtune.scaled_matmul(x, b, 1, 1, 1, dtype="bfp8", bias=b[0])),
        (ValueError, "SetDefaultDevice", lambda: mmtune.matmul(a, b)),
    ):
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("where", ["torch", "tiled"])
def test_a_bias_goes_with_a_batched_b_under_any_keywords(ttnn, device, shadow, where):
    a, b, bias = torch.randn(3, 64, 64), torch.randn(3, 64, 64), torch.randn(64)
    x, w, row = put(ttnn, device, a, "tiled"), put(ttnn, device, b, where), put(ttnn, device, bias, where)
    for keywords in [{"core_grid": "4x4"}, {"memory_config": ttnn.L1_MEMORY_CONFIG}, {"dtype": ttnn.bfloat8_b}] * 2:
        out = mmtune.matmul(x, w, bias=row, transpose_b=True, activation="relu", **keywords)
        torch.testing.assert_close(read(shadow, out), (a @ b.mT + bias).relu(), atol=1e-4, rtol=1e-4)
        assert out.memory_config() == keywords.get("memory_config", ttnn.DRAM_MEMORY_CONFIG)
        assert out.dtype == keywords.get("dtype", ttnn.float32)
    decision = mmtune.explain(x, w, bias=row)
    assert decision.steps[-1].name == "add the bias"
    assert "ttnn.add(" in decision.code


def test_a_thousand_calls_leave_the_allocator_where_it_was(ttnn, device):
    def used():
        return [
            ttnn.get_memory_view(device, kind).total_bytes_allocated_per_bank
            for kind in (ttnn.BufferType.DRAM, ttnn.BufferType.L1)
        ]

    cases = [
        ([2, 1, 8, 64], "row-major", [3, 64, 8], "tiled"),
        ([32, 64], "tiled", [64], "host"),
        ([8, 64], "torch", [3, 64, 8], "torch"),
        ([32, 512], "tiled", [512, 512], "torch"),
    ]
    cases = [(put(ttnn, device, torch.randn(a), i), put(ttnn, device, torch.randn(b), j)) for a, i, b, j in cases]
    for x, w in cases:  # compiled programs stay in DRAM
        mmtune.matmul(x, w, device=device)
    mmtune.invalidate()
    gc.collect()
    gc.disable()  # nothing may wait for the collector
    try:
        start = used()
        for x, w in cases * 250:
            mmtune.matmul(x, w, device=device)
        mmtune.invalidate()
        assert used() == start
    finally:
        gc.enable()


def gradients(function, tensors):
    leaves = [t.clone().requires_grad_() for t in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, torch.linspace(-1, 1, out.numel()).reshape(out.shape))


def assert_same_gradients(ours, theirs, *sizes):
    tensors = [torch.randn(size) for size in sizes]
    torch.testing.assert_close(gradients(ours, tensors), gradients(theirs, tensors), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "sizes",
    [
        ([5, 8], [8, 3]),
        ([2, 5, 8], [8, 3]),
        ([5, 8], [2, 8, 3]),
        ([2, 1, 5, 8], [3, 8, 4]),
        ([8], [2, 8, 3]),
        ([2, 5, 8], [8]),
        ([8], [8]),
    ],
)
def test_gradients(default_device, shadow, sizes):
    assert_same_gradients(mmtune.matmul, torch.matmul, *sizes)
    assert shadow.count("matmul", "minimal_matmul") == 3


def test_a_training_loop_sees_each_update(default_device):
    assert_same_gradients(
        lambda *t: mmtune.linear(*t, activation="silu"),
        lambda *t: torch.nn.functional.silu(torch.nn.functional.linear(*t)),
        [2, 5, 8],
        [3, 8],
        [3],
    )
    x, start, ends = torch.randn(16, 8), torch.randn(4, 8), []
    for linear in (mmtune.linear, torch.nn.functional.linear):
        w = start.clone().requires_grad_()
        optimiser = torch.optim.Adam([w], lr=0.1, fused=True)
        for _ in range(5):
            optimiser.zero_grad()
            linear(x, w).square().mean().backward()
            optimiser.step()
        ends.append(w)
    torch.testing.assert_close(*ends, atol=1e-4, rtol=1e-4)


def test_autograd_allows_what_torchs_does(default_device):
    assert_same_gradients(lambda a, b: mmtune.matmul(a, b).relu_(), lambda a, b: (a @ b).relu_(), [5, 8], [8, 3])
    x, w = torch.randn(5, 8), torch.randn(8, 3)
    expected = x.T @ torch.ones(5, 3)
    torch.testing.assert_close(torch.func.grad(lambda w: mmtune.matmul(x, w).sum())(w), expected)
    loss = mmtune.matmul(x, w.requires_grad_()).sum()
    w.detach().mul_(2)  # its own gradient does not depend on it
    torch.testing.assert_close(torch.autograd.grad(loss, w)[0], expected)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        mmtune.matmul(torch.autograd.forward_ad.make_dual(x, x), w.detach())


def test_autocast_is_followed(default_device, shadow):
    def layers(x, w, bias):
        return torch.addmm(bias, torch.nn.functional.linear(x, w), w, alpha=2)

    x, w, bias = torch.randn(5, 8), torch.randn(8, 8), torch.randn(8)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(mmtune.matmul(x, w), x @ w)
        ours = torch.compile(layers, backend="mmtune")(x, w, bias)
        torch.testing.assert_close(ours, layers(x, w, bias), atol=0.1, rtol=0.02)
    assert shadow.count("matmul", "minimal_matmul") == 3


EQUATIONS = [
    ("ij,jk", [5, 8], [8, 3]),
    ("bhqd,bhkd->bhqk", [2, 3, 5, 8], [2, 3, 4, 8]),
    ("...ij,...jk->...ki", [2, 1, 5, 8], [3, 8, 4]),
    ("ka,kB", [8, 5], [8, 3]),
    ("abc,cbd->da", [2, 3, 4], [4, 3, 5]),
    ("i,j->ji", [5], [3]),
    ("i,i->", [5], [5]),
    ("ijx,jk->ik", [5, 1, 2], [8, 3]),
    ("ijk->kij", [2, 3, 4]),
    ("...j->...", [2, 3, 4]),
]


@pytest.mark.parametrize("case", EQUATIONS, ids=lambda case: case[0])
def test_einsum(ttnn, device, default_device, shadow, case):
    equation, *sizes = case
    tensors = [torch.randn(size) for size in sizes]
    result = mmtune.einsum(equation, *(put(ttnn, device, t, "tiled") for t in tensors))
    torch.testing.assert_close(read(shadow, result), torch.einsum(equation, *tensors), atol=1e-4, rtol=1e-4)
    assert shadow.count("matmul", "minimal_matmul") == len(sizes) - 1
    assert_same_gradients(lambda *t: mmtune.einsum(equation, *t), lambda *t: torch.einsum(equation, *t), *sizes)


def test_einsum_names_what_it_does_not_do(default_device):
    a = torch.ones(3, 3)
    for equation, count, words in (
        ("ii->i", 1, "diagonal"),
        ("ij,jk,kl", 3, "3 operands"),
        ("ij->k", 1, "output"),
        ("i,j", 2, "dims"),
    ):
        with pytest.raises(RuntimeError, match=words):
            mmtune.einsum(equation, *[a] * count)
    with pytest.raises(NotImplementedError, match="bias="):
        mmtune.einsum("ij,jk->ki", a, a, bias=a[0])


def test_einsum_gives_a_tensor_of_its_own_where_it_is_asked_to(ttnn, device, shadow):
    x = put(ttnn, device, torch.randn(32, 32), "tiled")
    assert (
        mmtune.einsum("ij,jk->ki", x, x, memory_config=ttnn.L1_MEMORY_CONFIG).memory_config() == ttnn.L1_MEMORY_CONFIG
    )
    ttnn.deallocate(mmtune.einsum("ij->ij", x))
    assert x.is_allocated()


@pytest.mark.parametrize("dtype", ["bfloat8_b", "bfloat4_b"])
@pytest.mark.parametrize("M", [32, 1024])
def test_scaled_matmul(ttnn, device, shadow, dtype, M):
    x, w = (
        ttnn.from_torch(torch.randn(size), ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device)
        for size in ([M, 64], [64, 96])
    )
    on_device = ttnn.from_torch(torch.tensor([0.5]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
    out, amax = mmtune.scaled_matmul(
        x, w, on_device, torch.tensor(-3.0), 4, dtype=getattr(ttnn, dtype), return_amax=True
    )
    y = (0.5 * read(shadow, x)) @ (-3 * read(shadow, w))
    torch.testing.assert_close((read(shadow, out), read(shadow, amax)), (4 * y, y.abs().max()), atol=1e-3, rtol=1e-4)
    assert (out.dtype, tuple(out.shape), amax.dtype, tuple(amax.shape)) == (
        getattr(ttnn, dtype),
        (M, 96),
        ttnn.bfloat16,
        (),
    )
    assert isinstance(mmtune.scaled_matmul(x, w, 1, 1, 1, dtype=dtype), ttnn.Tensor)


def test_compile_keeps_scalars_on_their_side(default_device, shadow):
    def function(a, b, c):
        sides = [
            op(*pair)
            for op in (operator.add, operator.sub, operator.mul, operator.truediv)
            for pair in ((a @ b, 3), (3, torch.mm(a, b)))
        ]
        more = [torch.addmm(c, a, b, alpha=2, beta=-0.5), (c * torch.nan).addmm(a, b, beta=0), torch.addmm(c[0], a, b)]
        return *sides, *more, a[None].bmm(b[None]), torch.matmul(a, other=b), a.long() @ b.long()

    tensors = torch.rand(5, 8) + 1, torch.rand(8, 3) + 1, torch.randn(5, 3)
    torch.testing.assert_close(
        torch.compile(function, backend="mmtune")(*tensors), function(*tensors), atol=1e-4, rtol=1e-4
    )
    assert shadow.count("matmul", "linear", "minimal_matmul") == 13


def test_compile_finds_every_spelling_of_a_product(default_device, shadow):
    def function(a, b):
        c = a.clone()
        c @= b
        kept = torch.utils.checkpoint.checkpoint(torch.mm, a, b, use_reentrant=False)
        return c.relu_(), kept, torch.linalg.matmul(a, b), torch.ops.aten.mm.default(a, b), torch.mm(a, b, out=None)

    a, b = torch.randn(5, 8, requires_grad=True), torch.randn(8, 8)
    torch.testing.assert_close(torch.compile(function, backend="mmtune")(a, b), function(a, b))
    assert shadow.count("matmul", "minimal_matmul") == 5
    mapped = torch.vmap(lambda row: row @ b)
    torch.testing.assert_close(torch.compile(mapped, backend="mmtune")(a), a @ b)


def test_compiling_a_hugging_face_model_caches_its_weights_and_records_its_spec(
    default_device, shadow, tmp_path, monkeypatch
):
    from transformers import LlamaConfig, LlamaForCausalLM

    from mmtune.runtime import record
    from mmtune.sweep import spec

    monkeypatch.setenv("MMTUNE_RECORD", str(tmp_path / "met.toml"))
    config = LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=160, num_hidden_layers=1, num_attention_heads=2
    )
    model, tokens = LlamaForCausalLM(config).eval(), torch.arange(7)[None]
    compiled = torch.compile(model, backend="mmtune")
    with torch.no_grad():
        torch.testing.assert_close(compiled(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-3)
        first = shadow.count("from_torch")
        compiled(tokens)
    assert shadow.count("from_torch") == 2 * first - 8  # its eight weights
    record.save()
    record._unsaved.clear()
    assert {(64, 64), (64, 160), (160, 64), (64, 96)} <= {(p.K, p.N) for p in spec.load(tmp_path / "met.toml").problems}
