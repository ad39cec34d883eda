"""The first run of a call, which builds it and shows its outputs, its weights and its state."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradcheck import counting, watchdog
from gradcheck.calls.call import Call
from gradcheck.counting import Stage
from gradcheck.errors import UsageError, first_line
from gradcheck.fatal import is_fatal
from gradcheck.frameworks import nests
from gradcheck.frameworks.discovery import reach_of
from gradcheck.frameworks.engine import Leaf
from gradcheck.frameworks.keras import optimizers
from gradcheck.frameworks.modules import weights_of
from gradcheck.frameworks.patching import all_of
from gradcheck.frameworks.signatures import as_list
from gradcheck.frameworks.state import Weights
from gradcheck.frameworks.tensors import Named


@counting.stage(Stage.BIND)
def discover(call: Call, wrt: Any, variables: Any) -> None:
    """Fills in the call's leaves, weights and outputs."""
    __tracebackhide__ = True
    state, named = call.state, as_list(variables)
    if not all(map(call.reachable, named)):
        raise UsageError("variables holds something that is no variable: list variables")
    declared = [nests.unwrap(v) for v in call.reachable(named)]
    roots = (call.fn, call.args, call.kwargs, declared, as_list(wrt))
    state.objects.add_owned(call.given.objects)
    state.add_reach(reach_of(call.framework, *roots))
    state.add(leaf.variable for leaf in call.candidates)
    state.add(tensor for _, tensor in call.given.tensors.values())  # some were made from NumPy
    call.narrowed = wrt is not None
    call.leaves = call.selector.arguments_among(wrt) if call.narrowed else _usual_inputs(call)
    for _ in range(2):
        outputs, returned = _run_or_explain(call)
        if not call.watch.created:
            break
        state.add_reach(reach_of(call.framework, *roots))  # for the names of the new ones
    call.output_names = [name for name, _ in outputs]
    for name, output in nests.leaves(returned, "output"):
        call.output_accessors[name] = call.framework.accessor(output)
    _find_weights(call, declared)
    if call.narrowed:
        call.leaves = call.select("wrt", wrt)
        return
    for weight in call.watch.unusable:
        raise UsageError(
            f"the weight '{state.name(weight)}' is {nests.unusable_kind(weight)}, which gradcheck "
            "cannot read or move: freeze it, or list the others in `wrt`"
        )
    call.skipped += [leaf.name for leaf in call.candidates if leaf not in call.leaves]
    call.leaves = call.leaves + call.weights


def _usual_inputs(call: Call) -> list[Leaf]:
    leaves, needs_gradient = call.given.usual_leaves(), call.framework.needs_gradient
    for path, tensor in call.given.unusable.items():
        if needs_gradient(tensor) or not any(leaf.needs_gradient for leaf in leaves):
            nests.require_usable(path, tensor)
        call.skipped.append(path)
    return leaves


def _find_weights(call: Call, declared: list[Any]) -> None:
    def run(weights: Weights) -> list[Any]:
        call.count_evaluation()
        return [tensor for _, tensor in call.run((), weights=weights)[0]]

    state = call.state
    read = {id(v): v for v in (*state.weights_read(call.watch, run), *declared)}
    for leaf in call.candidates:
        if leaf.variable is None and id(leaf.like) in read and leaf.needs_gradient:
            call.given.pass_as_it_is(leaf)
    for variable in (*call.watch.created, *(leaf.variable for leaf in call.candidates)):
        read.pop(id(variable), None)
    own = {id(v): v for v in map(nests.unwrap, weights_of(call.fn))}  # they give the order
    for key, variable in (own | read).items():
        usable = key in read and key in state.variables and nests.is_float(variable)
        if usable and state.trainable(variable) and state.takes_a_slope(variable):
            call.weights.append(call.new_weight(variable))


def _run_or_explain(call: Call) -> tuple[Named, Any]:
    """An exception is the user's own only if the call raises as it was given, too."""
    __tracebackhide__ = True
    try:
        return _watched_run(call)
    except Exception as error:
        if isinstance(error, (UsageError, *call.framework.out_of_memory)) or is_fatal(error):
            raise
        needing = [leaf for leaf in call.leaves if leaf.needs_gradient]
        if not _runs(call, needing):
            raise
        # Some kernels refuse an argument that needs a gradient, as they do class weights.
        refused = [v for v in call.leaves if v not in needing and not _runs(call, [*needing, v])]
        if not refused:
            raise UsageError(
                f"fn runs, but not while gradcheck follows its ops ({first_line(error, 200)}): "
                "check the parts around the op that raises"
            ) from error
        if call.narrowed:
            raise UsageError(
                f"wrt names '{refused[0].name}', by which fn cannot be differentiated "
                f"({first_line(error, 200)}): leave it out"
            ) from error
    call.leaves = [leaf for leaf in call.leaves if leaf not in refused]
    return _watched_run(call)


def _guards(call: Call) -> Any:
    refuse = optimizers.refuse_a_step
    guards = [optimizers.refusing_optimizers(), call.framework.refusing_optimizers(refuse)]
    return all_of([*([] if call.runs_optimizers else guards), call.framework.running()])


def _runs(call: Call, leaves: list[Leaf]) -> bool:
    """Whether the function runs with nothing listening, if these arguments need a gradient."""
    if not call.framework.marks_inputs:  # listening is then no more than a tape
        return False
    call.state.restore()
    call.count_evaluation()
    try:
        with _guards(call):
            call.with_leaves(leaves).raw()
    except Exception:
        return False
    finally:
        call.state.restore()
    return True


def _watched_run(call: Call) -> tuple[Named, Any]:
    """Named outputs, and what `fn` returned."""
    __tracebackhide__ = True
    state = call.state
    call.count_evaluation()
    if state.streams:  # later runs get the random numbers of this one
        call.draws = call.framework.draws_class()
    with _guards(call), call.holding_draws(), watchdog.RunTimer().running(is_probe=False):
        (outputs, returned), call.watch = state.watched(lambda: call.run(()))
    call.outputs = [np.array(nests.to_numpy(tensor)) for _, tensor in outputs]
    # A training step that was traced earlier runs no Python, so only its counter gives it away.
    counters = (v for v in state.variables.values() if not nests.is_float(v))
    counters = (v for v in counters if optimizers.is_a_step_counter(state.name(v)))
    if not call.runs_optimizers and any(map(state.has_changed, counters)):
        optimizers.refuse_a_step()
    if state.streams:
        state.streams.note_which_are_used()
    state.restore()
    return outputs, returned
