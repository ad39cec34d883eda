"""Writes PyTorch's objects and derivatives as source."""

from __future__ import annotations

from typing import Any

import torch

from gradcheck.adapters.torch import private
from gradcheck.adapters.torch.binding.tensors import numbers_of
from gradcheck.frameworks import nests
from gradcheck.frameworks.emitter import Dialect, Emitter
from gradcheck.frameworks.engine import Leaf

_HELPERS = """\
def tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype("float32")).bfloat16().requires_grad_()
    return torch.tensor(array, requires_grad=True)


def numbers(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def shift(sources, k, change):
    sources[k].data += tensor(np.asarray(change)).data
"""
_REVERSE = """\
    pairs = [(y, u) for y, u in zip({function}(own), vectors) if y.requires_grad]
    if not pairs:
        return [torch.zeros_like(x) for x in own]
    outputs, vectors = zip(*pairs)
    found = torch.autograd.grad(outputs, own, vectors, create_graph={again}, materialize_grads=True)
    return list(found)
"""
_FORWARD = """\
    dual = torch.autograd.forward_ad
    with dual.dual_level():
        own = [dual.make_dual(x, v) for x, v in zip(own, vectors)]
        pairs = [dual.unpack_dual(y) for y in function(own)]
    return [torch.zeros_like(y) if tangent is None else tangent for y, tangent in pairs]
"""
_WEIGHTS = """\
    for weight, source in [{pairs}]:
        if source is not weight:  # it carries a tangent
            with torch.no_grad():
                weight.copy_(source)
"""


class TorchEmitter(Emitter):
    aliases = {"torch": "torch"}
    namespaces = (
        "torch", "torch.nn", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft",
        "torch.autograd", "torch.amp",
    )  # fmt: skip
    dialect = Dialect(
        _HELPERS,
        _REVERSE.format(function="function", again=True),
        _FORWARD,
        {},
        {("compile", "reverse"): _REVERSE.format(function="torch.compile(function)", again=False)},
        repeatable="torch.use_deterministic_algorithms(True)",
    )

    def __init__(self, state: Any, prefer_imports: bool = False, reserved: str = "") -> None:
        super().__init__(state, prefer_imports, reserved + " weight source dual")
        self._autocast = state.autocast.types
        if state.has_drawn and not state.only_variables:
            stream = self._assign(
                object(), "stream", self.expression(state.around.streams.states[0])
            )
            self._restores.append(f"torch.set_rng_state({stream})")

    def source_of_leaf(self, leaf: Leaf) -> str:
        if leaf.value.dtype.name == "bfloat16":
            self._imports.add("import ml_dtypes")
        return super().source_of_leaf(leaf)

    def start_of_call(self, leaves: list[Leaf]) -> str:
        weights = ((k, leaf.variable) for k, leaf in enumerate(leaves) if leaf.variable is not None)
        pairs = ", ".join(f"({self.expression(v)}, sources[{k}])" for k, v in weights)
        casts = (
            f"    target = torch.autocast({k!r}, {t})(target)\n" for k, t in self._autocast.items()
        )
        return (_WEIGHTS.format(pairs=pairs) if pairs else "") + "".join(casts)

    def source_for(self, given: Any, values: str) -> str:
        if getattr(given, "layout", torch.strided) == torch.strided:
            return f"{values}.clone()"
        return self._sparse(given, values)

    def _sparse(self, given: Any, values: str) -> str:
        indices = ", ".join(self.expression(part) for _, part in nests.structure(given))
        parts = f"{indices}, {values}, {tuple(given.shape)}"
        if given.is_sparse:
            return f"torch.sparse_coo_tensor({parts})"
        return f"torch.sparse_compressed_tensor({parts}, layout={given.layout})"

    def _literal(self, value: Any) -> str:
        known = id(value) in self._state.variables
        array = self._state.saved_value(value) if known else numbers_of(value)
        if array.dtype.name == "bfloat16":
            self._imports.add("import ml_dtypes")
            return f"torch.tensor({self._array(array.astype('float32'))}).bfloat16()"
        return f"torch.tensor({self._array(array)})"

    def _own_plain(self, value: Any) -> str | None:
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, torch.device):
            return "torch.device('cpu')"
        if (name := private.name_of_op(value)) and not isinstance(value, torch.library.CustomOpDef):
            return "torch.ops." + ("" if "::" in name else "aten.") + name.replace("::", ".")
        if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):
            return None
        if value.layout != torch.strided:
            return self._sparse(value, self.expression(nests.to_numpy(value)))
        return None if id(value) in self._state.variables else self._literal(value)

    def _own_object(self, value: Any, hint: str) -> str | None:
        if isinstance(value, torch.Tensor):
            return self._tensor(value, hint)
        if (plain := private.before_compiling(value)) is not None:
            return self._assign(value, hint, f"torch.compile({self.expression(plain, hint)})")
        if isinstance(value, torch.nn.Module):
            return self._torch_module(value, hint)
        if isinstance(value, torch.Generator):
            name = self._assign(value, hint, "torch.Generator()")
            self._restores.append(f"{name}.set_state({self.expression(value.get_state())})")
            return name
        if isinstance(value, torch.library.CustomOpDef):
            return self._custom_op(value, hint)
        return None

    def _tensor(self, value: Any, hint: str) -> str:
        start = self._assign(object(), f"{hint}_start", self._literal(value))
        made = f"{start}.clone().requires_grad_({value.requires_grad})"
        if isinstance(value, torch.nn.Parameter):
            made = f"torch.nn.Parameter({start}.clone(), {value.requires_grad})"
        self._restores.append(f"{(name := self._assign(value, hint, made))}.data.copy_({start})")
        return name

    def _torch_module(self, module: Any, hint: str) -> str:
        name = self._assign(module, hint, f"object.__new__({self.expression(type(module))})")
        fields, finish = private.fields_of(module)
        self._lines.append(f"torch.nn.Module.__init__({name})")
        self._lines.append(f"vars({name}).update({self.expression(fields)})")
        if finish:
            self._lines.append(f"{name}.{finish}()")
        return name

    def _custom_op(self, op: Any, hint: str) -> str:
        schema, kernel, backward, setup = private.parts_of_custom_op(op)
        parts = f"{private.name_of_op(op)!r}, {self.expression(kernel)}"
        made = f"torch.library.custom_op({parts}, mutates_args=(), schema={schema!r})"
        name = self._assign(op, hint, made)
        if backward is not None:
            rules = f"{self.expression(backward)}, setup_context={self.expression(setup)}"
            self._lines.append(f"{name}.register_autograd({rules})")
        return name
