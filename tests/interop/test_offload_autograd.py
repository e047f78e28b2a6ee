"""An offloaded module under autograd, the compiler and a graph capture."""

import functools

import pytest

import dnnl_mem as dm
from tests.interop.offloading import Block, Pair, Stack, interop, nn, on_each_device, same, torch
from tests.support import require

checkpoint = functools.partial(require("torch.utils.checkpoint").checkpoint, use_reentrant=False)
pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.timeout(300),
    pytest.mark.usefixtures("one_torch_thread"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(TensorFloat32|cuBLAS):UserWarning"),
]


class Keeping(torch.autograd.Function):
    """As some quantizers do, it keeps the weight on the context, out of autograd's sight."""

    @staticmethod
    def forward(context, x, weight):
        context.weight = weight.t()
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        return gradient @ context.weight, None


class Unusual(Block):
    def forward(self, x):
        return x + (Keeping.apply(x, self.down.weight.data).tanh() @ self.up.weight.data) / 4


class Recomputing(Block):
    def forward(self, x):
        return x + checkpoint(lambda x: self.down(self.up(x).tanh()), x)


def in_turn(blocks, x):
    return functools.reduce(lambda x, block: block(x), blocks, x)


FORWARDS = {
    "plain": (Block, None),
    "unusual": (Unusual, None),
    "each block recomputed": (
        Block,
        lambda blocks, x: in_turn([functools.partial(checkpoint, b) for b in blocks], x),
    ),
    "all recomputed at once": (Block, lambda blocks, x: checkpoint(in_turn, list(blocks), x)),
    "recomputed within each block": (Recomputing, None),
    "reentrant": (Block, lambda blocks, x: checkpoint(in_turn, list(blocks), x, use_reentrant=True)),
}


def gradients(module, x, order=None):
    x = x.clone().requires_grad_()
    module(x, order).square().sum().backward()
    return [x.grad, *(each.grad for each in module.parameters())]


@on_each_device
@pytest.mark.parametrize(("block", "order"), FORWARDS.values(), ids=FORWARDS)
@pytest.mark.parametrize("host_limit", [None, 0])
def test_a_backward_pass_gives_the_right_gradients(device, block, order, host_limit):
    pair = Pair(Stack(block), device, host_limit=host_limit)
    for _ in range(2):
        assert same(*(gradients(module, pair.x, order) for module in pair))
    assert all(each.grad is None or each.grad.device == each.device for each in pair.ours.parameters())
    pair.handle.close()
    assert all(each.grad is None or each.grad.is_cpu for each in pair.ours.parameters())


class Learning(Block):
    def forward(self, x):
        with torch.enable_grad():
            self.up(x.detach()).square().sum().backward()
        return super().forward(x)


def with_its_slope(blocks, x):
    return torch.autograd.grad(checkpoint(in_turn, list(blocks), x).sum(), x)[0]


@on_each_device
def test_a_backward_pass_within_a_call(device):
    pair = Pair(Stack(Learning), device, 0)
    pair.check()
    assert same(*([block.up.weight.grad for block in module.blocks] for module in pair))
    pair = Pair(Stack(), device, 0)
    assert same(*(module(pair.x, with_its_slope) for module in pair))


@on_each_device
def test_training(device):
    pair = Pair(Stack(), device)
    first = pair.check()
    for module in pair:
        # Halving is exact, whichever device does it.
        optimizer = torch.optim.SGD(module.parameters(), 2**-8)
        for _ in range(3):
            gradients(module, pair.x)
            optimizer.step()
            optimizer.zero_grad()
    assert not same(pair.check(), first)


@on_each_device
def test_a_second_derivative(device):
    def curvature(module):
        x = pair.x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, module.blocks[3].up.weight])

    pair = Pair(Stack(), device, 0)
    torch.testing.assert_close(*map(curvature, pair), check_device=False)


@on_each_device
@pytest.mark.parametrize("edited", ["a weight", "an activation"])
def test_an_edit_between_the_passes_raises_as_it_would_have(device, edited):
    pair, seen = Pair(Stack(), device, 0), []
    block = pair.ours.blocks[3]
    with block.down.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments)):
        loss = pair.ours(pair.x).sum()
    with torch.no_grad():
        (block.up.weight if edited == "a weight" else seen[0]).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.enable_grad, functools.partial(torch.autocast, "cuda")])
def test_neither_autograd_nor_autocast_keeps_weights_on_the_device(mode):
    pair = Pair(Stack(lambda: Block(1 << 14), 8), "cuda", 0)
    pair.check()
    with torch.no_grad(), mode():
        pair.resident(pair.x[:1])
        before = torch.cuda.memory_allocated()
        result = pair.ours(pair.x[:1])
        assert result.isfinite().all()
        assert torch.cuda.memory_allocated() - before < pair.ours.blocks[0].up.weight.nbytes


class Layer(Block):
    """As transformers' layers do, it overrides the call."""

    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


def in_place(blocks, **options):
    for block in blocks:
        block.compile(**options)


def wrapped(blocks, **options):
    for at, block in enumerate(blocks):
        blocks[at] = torch.compile(block, **options)


def forward_alone(blocks, **options):
    for block in blocks:
        block.forward = torch.compile(block.forward, **options)


@pytest.fixture
def graphs():
    """A backend that counts the graphs that it is given."""

    def backend(graph, inputs):
        backend.count += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    backend.count = 0
    torch.compiler.reset()
    yield backend
    torch.compiler.reset()


@on_each_device
@pytest.mark.parametrize("compile_blocks", [in_place, wrapped, forward_alone])
@pytest.mark.parametrize("block", [Block, Layer])
@pytest.mark.parametrize("when", ["before", "after"])
def test_blocks_compiled_one_by_one(device, compile_blocks, block, when, graphs):
    model = Stack(block, 12)
    if when == "before":
        compile_blocks(model.blocks, fullgraph=True, backend=graphs)
    pair = Pair(model, device, resident=Stack(block, 12))
    if when == "after":
        compile_blocks(model.blocks, fullgraph=True, backend=graphs)
    with torch.no_grad():
        for _ in range(2):
            assert same(model(pair.x), pair.resident(pair.x))
            for module in pair:
                module.blocks[5].up.weight.data.mul_(2)
    assert graphs.count == 1
    pair.handle.close()
    with torch.no_grad():
        x = pair.x[:3].cpu()
        assert same(model(x), pair.resident.cpu()(x)) and graphs.count == 2


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_blocks_compiled_by_inductor(mode, graphs):
    pair = Pair(Stack(), "cuda")
    for module in pair:
        in_place(module.blocks, fullgraph=True, mode=mode)
    with torch.no_grad():
        for _ in range(4):
            results = []
            for module in pair:
                torch.compiler.cudagraph_mark_step_begin()
                results.append(module(pair.x).clone())
            assert same(*results)


@on_each_device
@pytest.mark.filterwarnings("ignore:The .grad attribute:UserWarning")
def test_gradients_through_compiled_blocks(device, graphs):
    pair = Pair(Stack(), device)
    for module in pair:
        in_place(module.blocks, fullgraph=True, backend=graphs)
    assert same(*(gradients(module, pair.x) for module in pair))


@on_each_device
def test_a_compiled_part_that_is_no_block(device, graphs):
    model = Stack()
    model.head = Layer()
    pair = Pair(model, device)
    model.head = torch.compile(model.head, fullgraph=True, backend=graphs)
    with torch.no_grad():
        assert same(model(pair.x), pair.resident(pair.x)) and graphs.count == 1


class Decaying(Block):
    def forward(self, x):
        self.gain.data.mul_(0.5)
        return super().forward(x)


@on_each_device
def test_a_compiled_block_that_writes_to_its_weight(device, graphs):
    pair = Pair(Stack(Decaying), device, 0)
    in_place(pair.ours.blocks, backend=graphs)
    with torch.no_grad():
        assert all(same(pair.ours(pair.x), pair.resident(pair.x)) for _ in range(3))


def from_outside(module, **options):
    return torch.compile(lambda x: module(x) + 0, **options)


@on_each_device
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "compile_all", [torch.compile, from_outside, lambda m, **options: m.compile(**options) or m]
)
def test_compiling_the_whole_module_works_or_raises(device, compile_all, fullgraph, graphs):
    pair = Pair(Stack(), device)
    compiled = compile_all(pair.ours, fullgraph=fullgraph, backend=graphs)
    with torch.no_grad():
        for _ in range(2):
            try:
                assert same(compiled(pair.x), pair.resident(pair.x))
            except RuntimeError:
                assert fullgraph or compile_all is not torch.compile
            for module in pair:
                module.blocks[3].up.weight.data.mul_(2)
    assert same(pair.ours.state_dict(), pair.resident.state_dict())


@on_each_device
def test_a_module_that_streams_nothing_is_compiled_whole(device, graphs):
    pair = Pair(Stack(), device, 1)
    assert same(torch.compile(pair.ours, fullgraph=True, backend=graphs)(pair.x), pair.resident(pair.x))
    assert graphs.count == 1


@on_each_device
def test_a_compiled_module_is_refused_while_its_pool_sleeps(device, graphs):
    pair = Pair(Stack(), device, 1)
    compiled = torch.compile(pair.ours, backend=graphs)
    with torch.no_grad():
        compiled(pair.x)
        pair.pool.sleep()
        with pytest.raises(dm.InvalidArgumentError, match="asleep"):
            compiled(pair.x)


def with_other_tensors(module, x):
    return torch.func.functional_call(module, {name: each + 1 for name, each in module.named_parameters()}, x)


@on_each_device
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("trace", "message"),
    [
        (lambda module, x: torch.jit.trace(module, x, check_trace=False), "a trace cannot"),
        (lambda module, x: torch.export.export(module, (x,), strict=False), "a trace cannot"),
        (with_other_tensors, "functional_call"),
    ],
)
def test_what_would_bypass_the_streaming_is_refused(device, trace, message):
    pair = Pair(Stack(), device)
    with pytest.raises(dm.Error, match=message):
        trace(pair.ours, pair.x)
    pair.check()


def captured(module, x):
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        return graph, module(x)


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("is_warm", [True, False])
def test_a_whole_step_in_a_graph(share, is_warm):
    pair = Pair(Stack(lambda: Block(4096), 8), "cuda", share)
    (pair.ours if is_warm else pair.resident)(pair.x)
    graph, result = captured(pair.ours, pair.x)
    with torch.no_grad():
        for _ in range(3):
            pair.x.add_(0.1)
            graph.replay()
            eager = pair.ours(pair.x * 2)
            graph.replay()
            assert same([result, eager], [pair.resident(pair.x), pair.resident(pair.x * 2)])
            for module in pair:
                module.blocks[5].up.weight.data.mul_(2)
            pair.pool.sleep()
            pair.pool.wake()
        expected = pair.resident(pair.x)
        graph.replay()
        assert same(result, expected)
        # The graph keeps the memory that it uses.
        pair.handle.close()
        graph.replay()
        assert same(result, expected)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_graph_cannot_hold_is_refused():
    pair = Pair(Stack(), "cuda", host_limit=0)
    with pytest.raises(dm.UnsupportedError, match="host_limit"):
        captured(pair.ours, pair.x)
    pair.ours.head.bias = nn.Parameter(pair.ours.head.bias.clone())
    with pytest.raises(dm.UnsupportedError, match="capturing a graph"):
        captured(pair.ours, pair.x)
    pair.check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "engine", [lambda: dm.Engine("cuda"), lambda: interop.attach()[0]], ids=["own", "attached"]
)
def test_each_call_is_ordered_on_its_own_stream_behind_slow_kernels(engine):
    model, resident = Stack(lambda: Block(4096), 8), Stack(lambda: Block(4096), 8).cuda()
    for block in model.blocks:
        block.register_forward_pre_hook(lambda *_: torch.cuda._sleep(5_000_000))
    interop.offload(model, engine(), budget=3 << 20)
    x, results = torch.rand(4, 32, device="cuda"), []
    new = torch.rand_like(resident.blocks[0].up.weight)
    with torch.no_grad():
        expected = [resident(x)] * 4
        resident.blocks[0].up.weight.copy_(new)
        expected.append(resident(x))
        torch.cuda.synchronize()
        for stream in (
            torch.cuda.Stream(),
            torch.cuda.default_stream(),
            torch.cuda.Stream(),
            torch.cuda.Stream(),
        ):
            with torch.cuda.stream(stream):
                results.append(model(x))
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            model.blocks[0].up.weight.data.copy_(new, non_blocking=True)
            results.append(model(x))
    torch.cuda.synchronize()
    assert model.blocks[0].up.weight.is_cpu and same(results, expected)
