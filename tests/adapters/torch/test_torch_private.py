"""What gradcheck takes from PyTorch's private API still does what it did."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradcheck.adapters.torch import private
from gradcheck.frameworks.discovery import reach_of
from gradcheck.frameworks.loading import load


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, dy):
        return 2 * dy


@torch.library.custom_op("gradcheck_private::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


def triple_backward(context, dy):
    return 3 * dy


triple.register_autograd(triple_backward)


def test_ops_are_reported_in_both_passes_unless_they_are_hidden():
    x, seen = torch.ones(2, requires_grad=True), []

    def around(op, args, kwargs):
        seen.append((private.signature_of(op).name, private.in_backward()))
        return op(*args, **kwargs)

    with private.around_ops(around):
        x.sin().sum().backward()
        with private.tracing_paused():
            x.detach().exp()
    assert {("sin", False), ("cos", True)} <= set(seen) and "exp" not in dict(seen)


def test_a_signature_tells_writes_and_views():
    aten = torch.ops.aten
    assert private.signature_of(aten.add_.Tensor).written == {"self"}
    assert private.signature_of(aten.add.out).outs == {"out"}
    assert private.signature_of(aten.view.default).is_view
    assert private.name_of_op(aten.sin) == "sin"


def test_functions_and_their_backward_passes_are_routed():
    seen = []

    def noting(run, subject, *given):
        seen.append(subject)
        return run(subject, *given)

    with private.around_backwards(noting):
        Double.apply(torch.ones(1, requires_grad=True)).backward()
    assert private.run_backward(seen[0], [torch.ones(1)]) == 2


def test_a_custom_op_shows_its_parts():
    function = type(triple(torch.ones(1, requires_grad=True)).grad_fn)._forward_cls
    assert private.custom_op_behind(function) == (private.name_of_op(triple), triple_backward)
    assert private.custom_op_behind(Double) is None
    assert private.parts_of_custom_op(triple)[2] is triple_backward


def test_a_write_can_leave_a_pending_graph_usable():
    x = torch.zeros(1, requires_grad=True)
    y = x.sin()
    private.untracked(x).add_(0)
    with private.keeping_versions([x]):
        private.alias(x).add_(0)
    assert torch.autograd.grad(y, x)[0] == 1


def test_tensors_without_memory_and_transforms_are_told():
    assert private.has_memory(torch.ones(1)) and not private.has_memory(torch.ones(1).to_sparse())
    assert not private.is_symbolic_zero(torch.zeros(1)) and not private.in_func_transform()
    assert torch.vmap(lambda x: x * private.in_func_transform())(torch.ones(1)) == 1


def test_a_module_shows_its_parts():
    module = nn.BatchNorm1d(2)
    parameters, buffers, _ = private.registries_of(module)
    assert "weight" in parameters and "running_mean" in buffers
    assert private.fields_of(module)[0]["num_features"] == 2
    lstm = nn.LSTM(1, 1)
    assert hasattr(lstm, private.fields_of(lstm)[1])
    assert private.before_compiling(torch.compile(module, backend="eager")) is module


def test_a_tensor_shows_its_writes_and_its_hooks():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(torch.neg)
    x.register_post_accumulate_grad_hook(print)
    assert [list(hooks.values()) for hooks in private.hooks_on(x)] == [[torch.neg], [print]]
    y = torch.ones(1)
    assert private.version_of(y) < private.version_of(y.add_(1))


def test_the_graph_is_followed_as_far_as_a_node():
    early, late = (torch.ones(1, requires_grad=True) for _ in range(2))
    hidden = early.sin()
    start = private.next_node_number()
    assert [id(leaf) for leaf in private.leaves_behind([hidden * late], start)] == [id(late)]


def test_a_history_is_taken_away_and_given_back():
    x = torch.ones(1, requires_grad=True)
    hidden = 2 * x
    with private.detached_in_place(hidden) as could:
        hidden.sum().backward()
    assert could and x.grad is None
    assert torch.autograd.grad(hidden, x)[0] == 2


def test_the_ops_inside_a_higher_order_operator_are_reported():
    seen = []

    def around(op, args, kwargs):
        seen.append(private.signature_of(op).name)
        return op(*args, **kwargs)

    x = torch.ones(1)
    with private.around_ops(around):
        torch.cond(x > 0, torch.sin, torch.cos, (x,))
    assert "sin" in seen and "cos" not in seen


def test_a_checkpoint_can_be_kept_from_running_its_block_again():
    runs = []

    def block(x):
        runs.append(x)
        return x.sin()

    with private.keeping_activations():
        y = checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=False)
    y.backward()
    assert len(runs) == 1


def test_an_op_is_routed_above_autograd_in_one_thread_and_for_a_while():
    table, ids = torch.ones(2, 1, requires_grad=True), torch.tensor([1])

    def look_up():
        with private.around_ops(lambda op, args, kwargs: op(*args, **kwargs)):
            return torch.autograd.grad(torch.embedding(table, ids).sum(), table)[0][1].item()

    def doubled(run, *args):
        return 2 * table[ids]

    routed = private.above_autograd(torch.ops.aten.embedding.default, doubled)
    with routed, ThreadPoolExecutor(1) as pool:
        assert (look_up(), pool.submit(look_up).result()) == (2, 1)
    assert look_up() == 1


def test_an_op_is_found_by_its_name():
    assert torch.ops.aten.sin.default in private.ops_named("sin")
    assert private.ops_named("no_such_op") == private.ops_named("name") == []


def test_the_hooks_of_a_tensor_and_of_a_module_can_be_replaced():
    x, layer = torch.ones(1, requires_grad=True), nn.Identity()
    x.register_hook(torch.neg)
    layer.register_full_backward_hook(lambda *_: None)
    layer.register_full_backward_pre_hook(lambda *_: None)
    private.replace_hooks_on(x, lambda _: lambda gradient: 2 * gradient)
    with private.replacing_module_hooks(lambda _: lambda module, given, *rest: (3 * given[0],)):
        y = layer(x)
    assert torch.autograd.grad(y, x)[0].item() == 18


def test_a_step_can_be_skipped_once_from_its_hook():
    weight = torch.ones(2, requires_grad=True)
    weight.grad, optimizer = torch.ones(2), torch.optim.SGD([weight], 1.0)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)  # which holds the method itself

    def skip(optimizer, *_):
        assert not private.is_within_a_step()
        private.skip_step(optimizer, "loss")

    with optimizer.register_step_pre_hook(skip):
        assert optimizer.step() == "loss" and weight.tolist() == [1, 1]
    assert optimizer.step() is None and weight.tolist() == [0, 0]


def test_a_compiled_function_is_routed_however_it_is_held_and_is_not_compiled_again():
    graphs, seen = [], []
    compiled = torch.compile(lambda x: x.sin(), backend=lambda g, _: graphs.append(g) or g.forward)
    compiled(torch.ones(2))

    def around(own, x):
        seen.append(private.is_in_compiled_code())
        return own(x)

    with private.around_compiled_functions(around):
        compiled(torch.ones(2))
    compiled(torch.ones(2))
    assert seen == [True] and len(graphs) == 1
    assert len(reach_of(load("torch"), compiled).objects) < 1000


def test_a_function_mode_can_end_inside_another():
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, x = [], torch.ones(1)
    (own := private.function_mode(mode := Mode())).__enter__()
    with private.without_function_mode(mode):
        x.cos()
    x.sin()
    with torch.device("meta"):
        own.__exit__(None, None, None)
        assert torch.ones(1).is_meta
    assert x.tan() and {*seen} & {torch.Tensor.sin, torch.Tensor.cos, torch.Tensor.tan} == {
        torch.Tensor.sin
    }


def test_transforms_backward_passes_and_collectives_are_routed():
    seen, x = [], torch.ones(2, requires_grad=True)

    def around(run, *args, **kwargs):
        seen.append(run)
        return run(*args, **kwargs)

    with private.around_transforms(around):
        torch.vmap(torch.sin)(x), torch.func.grad(torch.sum)(x)
    with private.around_backward_passes(around):
        x.sum().backward()
    with private.around_collectives(lambda func, *_, **__: seen.append(func)):
        torch.distributed.all_reduce(x)
    assert len(seen) == 4 and private.storage_of(x[1]) == private.storage_of(x)


def test_a_function_that_was_bound_to_a_name_is_routed_and_then_left_as_it_was():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 / x.item() * x * x

    double, seen = Double.apply, []

    def noting(apply, function, *args):
        seen.append(function)
        return apply(function, *args)

    with private.around_functions(noting):
        assert double(torch.ones(())) == 2
        with pytest.raises(ZeroDivisionError):
            double(torch.zeros(()))
    assert double(torch.ones(())) == 2 and seen == [Double] * 2
    assert "__call__" not in vars(type(Double))
