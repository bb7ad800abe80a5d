"""moerig.torch in one process, against transformers' Mixtral block."""

import copy
import ctypes
import io
import json
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor

import h5py
import pytest

import moerig
from tests.peers.tiny_models import torch
from tests.peers.torch_cases import (
    DEVICE,
    EXPERTS,
    NAMES,
    REAL,
    TOKENS,
    TOP_K,
    WIDTH,
    assert_block,
    assert_close,
    layer_of,
    on_device,
    run_block,
)
from tests.peers.torch_mixtral import Mixtral, block_case
from tests.support.folders import ROOT

pytestmark = pytest.mark.gpu_long
MoE, Trace, checkpoint = moerig.torch.MoE, moerig.torch.Trace, torch.utils.checkpoint.checkpoint
CASE, OWN_GATE = block_case(), block_case(own_gate=True)
X, Y = on_device(CASE["x"]), CASE["expected"]["y"]
both_gates = pytest.mark.parametrize("case", [CASE, OWN_GATE], ids=["router", "own gate"])
both_checkpoints = pytest.mark.parametrize("reentrant", [True, False])


@both_gates
def test_outputs_and_gradients_are_mixtral_s(case):
    layer = layer_of(case)
    assert_block(run_block(layer, case), case)
    assert layer.load.tolist() == case["load"].tolist()


@pytest.mark.parametrize(
    ("experts", "top_k", "options"), [(4, 2, {"gate": "sigmoid"}), (4, 2, {"renormalise": False}), (4, 1, {})]
)
def test_other_gates_follow_their_formulas(experts, top_k, options):
    torch.manual_seed(0)
    layer = MoE(WIDTH, 16, experts, top_k, device=DEVICE, dtype=REAL, **options)
    logits = X.float() @ layer.router.float().T
    weights, ids = (logits.sigmoid() if "gate" in options else logits.softmax(-1)).topk(top_k)
    if "gate" in options:
        weights = weights / weights.sum(-1, keepdim=True)
    assert_close(layer(X), layer(X, ids, weights))


def test_one_expert_is_a_dense_feed_forward():
    layer = MoE(WIDTH, 16, 1, 1, device=DEVICE, dtype=REAL)
    gate, up = (X.float() @ layer.gate_up[0].float().T).chunk(2, -1)
    y = layer(X)
    assert_close(y, (torch.nn.functional.silu(gate) * up) @ layer.down[0].float().T)
    (y.sum() + layer.aux_loss).backward()
    assert not layer.router.grad.any()


def test_x_may_have_any_leading_shape_strides_and_alignment():
    layer = layer_of(CASE)
    shifted = torch.cat([X.new_zeros(1), X.flatten()])[1:].view_as(X)
    for x in X.view(2, 3, -1, WIDTH), X.T.contiguous().T, shifted:
        assert_close(layer(x), Y.view(x.shape))
    assert_close(layer(X[0]), Y[0])
    assert layer(X[:0]).shape == (0, WIDTH)
    assert layer.aux_loss == 0


def test_forwards_may_be_outstanding_and_a_backward_repeated():
    layer, unbalanced = layer_of(CASE), CASE["y_gradient"]
    mixtral = Mixtral()
    mixtral.load_state_dict({name: CASE[name] for name in NAMES})
    (2 * (mixtral(CASE["x"]) * unbalanced).sum()).backward()
    y = torch.cat([layer(X[:5]), layer(X[5:])])
    layer(X.repeat(9, 1))  # larger than any before, and never backpropagated
    for _ in range(2):
        y.backward(on_device(unbalanced), retain_graph=True)
    for name in NAMES:
        assert_close(getattr(layer, name).grad, getattr(mixtral, name).grad, name)


def test_threads_may_share_a_layer():
    layer, x = layer_of(CASE), X.repeat(40, 1)
    with ThreadPoolExecutor(4) as threads:
        for y in threads.map(lambda count: layer(x[: count * TOKENS]).detach(), 3 * list(range(1, 41))):
            assert_close(y, Y.repeat(len(y) // TOKENS, 1))


@pytest.mark.parametrize("frozen", [["router"], ["gate_up"], ["down"], NAMES])
def test_a_frozen_parameter_leaves_the_other_gradients_as_they_are(frozen):
    layer = layer_of(CASE)
    for name in frozen:
        getattr(layer, name).requires_grad_(False)
    results = run_block(layer, CASE)
    assert [results[name] for name in frozen] == [None] * len(frozen)
    assert_block(results | {name: CASE["expected"][name] for name in frozen}, CASE)


def test_a_weight_that_changed_before_backward_is_an_error():
    layer = layer_of(CASE)
    y = layer(X)
    layer.down.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_autocast_takes_fp32_parameters_and_gives_its_own_type():
    layer = layer_of(CASE, dtype=torch.float32)
    results = run_block(
        layer, CASE, call=torch.autocast(DEVICE, torch.bfloat16)(lambda x: layer(x.bfloat16()))
    )
    assert (results["y"].dtype, results["down"].dtype) == (torch.bfloat16, torch.float32)
    for name, expected in CASE["expected"].items():
        assert_close(results[name], expected, name, 2e-2)


@both_gates
@both_checkpoints
def test_checkpointing_keeps_every_gradient_and_is_traced_once(case, reentrant, tmp_path):
    layer = layer_of(case)

    def call(x, **gate):
        return checkpoint(layer, x, *gate.values(), use_reentrant=reentrant)

    with Trace(layer, tmp_path / "trace.h5", step_tokens=TOKENS) as trace:
        assert_block(run_block(layer, case, call=call), case)
        trace.step()
    with h5py.File(tmp_path / "trace.h5") as file:
        assert file["load/tokens"][:].tolist() == [[case["load"].tolist()]]


@both_checkpoints
@pytest.mark.parametrize("where", ["after", "returned", "collected"])
def test_each_checkpoint_of_a_shared_layer_gets_its_own_aux_loss_s_gradient(reentrant, where):
    def router_gradient(wrap):
        layer, collected = layer_of(CASE), []

        def block(x):
            y = layer(x)
            collected.append(layer.aux_loss)
            return y, layer.aux_loss

        x, loss = X.clone().requires_grad_(), 0
        for weight in 1, 0, 3:
            x, returned = wrap(block, x)
            aux_loss = {"after": layer.aux_loss, "returned": returned, "collected": collected[-1]}[where]
            loss = loss + weight * aux_loss if weight else loss
        (loss + x.sum()).backward()
        return layer.router.grad

    ours = router_gradient(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    assert_close(ours, router_gradient(lambda block, x: block(x)))


@both_checkpoints
def test_a_recomputation_leaves_neither_its_activations_nor_its_load(reentrant):
    layer, activations = layer_of(CASE), []

    def block(x):
        hidden = x.sin()
        activations.append(weakref.ref(hidden.untyped_storage()))
        return layer(hidden).cos()

    y = checkpoint(block, X.clone().requires_grad_(), use_reentrant=reentrant)
    layer(X)
    y.sum().backward()
    assert [activation() for activation in activations] == [None, None]
    assert layer.load.tolist() == CASE["load"].tolist()


def test_autocast_leaves_aux_loss_in_fp32():
    layer = layer_of(CASE)
    with torch.autocast(DEVICE, torch.bfloat16):
        layer(X)
        assert_close(layer.aux_loss, CASE["expected"]["aux_loss"])
        assert layer.aux_loss.dtype == torch.float32


def test_make_fx_records_the_layer():
    with torch.no_grad():
        recorded = torch.fx.experimental.proxy_tensor.make_fx(layer_of(CASE))(X * 2)
        assert_close(recorded(X), Y)


def test_a_capture_that_would_wait_for_the_host_is_refused():
    if DEVICE == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    layer = layer_of(CASE)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="CUDA graph"):
        layer(X * 1, IDS, WEIGHTS)
    assert_close(layer(X), Y)


def test_second_derivatives_and_forward_mode_gradients_are_refused():
    x = X.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(layer_of(CASE)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"backward through moerig\.backward"):
        (gradient + x).sum().backward()
    with pytest.raises(ValueError, match="forward-mode"):
        torch.func.jvp(layer_of(CASE), (X,), (X,))


def test_an_aux_loss_whose_checkpoint_is_not_recomputed_is_an_error():
    layer = layer_of(CASE)
    checkpoint(layer, X.clone().requires_grad_(), use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        layer.aux_loss.backward()


@both_gates
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_all_layers_compile_to_one_graph(case, backend):
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for layer in layer_of(case), layer_of(case):
            compiled = torch.compile(layer, fullgraph=True, backend=backend)
            assert_block(run_block(layer, case, call=compiled), case)


@both_checkpoints
def test_a_compiled_layer_may_be_checkpointed(reentrant):
    torch.compiler.reset()
    layer = layer_of(CASE)
    compiled = torch.compile(layer, backend="aot_eager")
    assert_block(
        run_block(layer, CASE, call=lambda x: checkpoint(compiled, x, use_reentrant=reentrant)), CASE
    )


def test_a_checkpoint_compiles_to_one_graph_if_dynamo_lets_it_set_aux_loss():
    torch.compiler.reset()
    layer = layer_of(CASE)
    call = torch.compile(
        lambda x: checkpoint(layer, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_block(run_block(layer, CASE, call=call), CASE)


def test_a_copy_a_pickle_and_a_layer_from_the_meta_device_work_by_themselves():
    layer = layer_of(CASE)
    layer(X)
    stored = io.BytesIO()
    torch.save(layer, stored)
    stored.seek(0)
    with torch.device("meta"):
        late = MoE(WIDTH, layer.options.expert_width, EXPERTS, TOP_K, balance_loss=layer.balance_loss)
    with pytest.raises(ValueError, match="to_empty"):
        late(X)
    late.to_empty(device=DEVICE).to(REAL).load_state_dict(layer.state_dict())
    for other in copy.deepcopy(layer), torch.load(stored, weights_only=False), late:
        assert_block(run_block(other, CASE), CASE)
    assert layer.down.grad is None


def test_a_process_may_make_more_layers_than_a_context_holds():
    first = layer_of(CASE)
    y = first(X)
    with ThreadPoolExecutor(2) as threads:  # which must not both make it in the library
        for _ in range(moerig.torch._context.MOST_LAYERS + 1):
            list(threads.map(MoE(8, 8, 1, 1, device=DEVICE, dtype=REAL), 2 * [X[:1, :8]]))
    y.sum().backward()
    assert_block(run_block(first, CASE), CASE)


IDS, WEIGHTS = on_device(OWN_GATE["experts"]), on_device(OWN_GATE["weights"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([X[:, 1:]], r"x has shape \[48, 31\], but must have \[48, 32\]"),
        ([X[0, 0]], "x has shape"),
        ([X.half()], "x is torch.float16, but .* or use torch.autocast"),
        ([X.to("meta")], "x is on meta"),
        ([[1.0]], "x is a list"),
        ([X, IDS], "weights must be a dense tensor"),
        ([X, IDS[:, :1], WEIGHTS], "experts has shape"),
        ([X, WEIGHTS, WEIGHTS], "experts is .* must be torch.int64"),
        ([X, IDS - 1, WEIGHTS], "-1"),
        ([X, IDS * 0, WEIGHTS], "twice"),
    ],
)
def test_bad_input_is_refused_and_the_layer_goes_on(arguments, message):
    layer = layer_of(CASE)
    with pytest.raises(ValueError, match=message):
        layer(*arguments)
    assert_close(layer(X), Y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 0}, "width is 0"),
        ({"top_k": 5}, "only 4 experts"),
        ({"gate": "hash"}, "gate is 'hash'"),
        ({"group": -100}, "group that has this rank"),
    ],
)
def test_bad_options_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        MoE(**{"width": 8, "expert_width": 8, "experts": 4, "top_k": 2} | change)


def test_a_trace_has_the_model_s_layers_in_order_and_only_their_training(tmp_path, build):
    layers, path = torch.nn.ModuleList([layer_of(CASE), layer_of(CASE)]), tmp_path / "trace.h5"
    early = layers[1](X)
    with Trace(layers, path, step_tokens=TOKENS, steps=2) as trace:
        early.sum().backward()
        assert '"live"' in subprocess.check_output([build / "moerig", "report", path, "--json"], text=True)
        for step in range(2):
            run_block(layers[1], OWN_GATE)
            run_block(layers.train()[0], CASE)
            layers[0].eval()(X)
            MoE(WIDTH, 8, 3, 1, device=DEVICE, dtype=REAL)(X)
            trace.step(loss=torch.tensor(step + 1.0, requires_grad=True))
    with pytest.raises(ValueError, match=r"exists; .* force=True"), Trace(layers, path, step_tokens=TOKENS):
        pass
    with h5py.File(path) as file:
        assert file["load/tokens"][:].tolist() == 2 * [[CASE["load"].tolist(), OWN_GATE["load"].tolist()]]
        assert file["train/loss"][:].tolist() == [1, 2]
    assert json.loads(subprocess.check_output([build / "moerig", "report", path, "--json"]))
    with Trace(layers, path, step_tokens=TOKENS, force=True):
        pass


def test_the_structs_are_laid_out_as_the_header_s(tmp_path):
    _library = moerig.torch._library
    structs = {
        "message": _library.Message,
        "delivery": _library.Delivery,
        "ranks": _library.Ranks,
        "context_options": _library.ContextOptions,
        "layer_options": _library.LayerOptions,
        "loan": _library.Loan,
        "forward": _library.Forward,
        "backward": _library.Backward,
        "trace_options": _library.TraceOptions,
        "step": _library.Step,
    }
    lines = ['#include "experts/library/moerig.h"']
    for name, struct in structs.items():
        for field, kind in vars(struct)["_fields_"]:
            place = f"offsetof(moerig_{name}, {field}) == {getattr(struct, field).offset}"
            size = f"sizeof((moerig_{name} *)0)->{field} == {ctypes.sizeof(kind)}"
            lines.append(f'_Static_assert({place} && {size}, "{name}.{field}");')
    (tmp_path / "layout.c").write_text("\n".join(lines))
    subprocess.run(["mpicc", "-fsyntax-only", f"-I{ROOT}", tmp_path / "layout.c"], check=True)


def test_a_side_stream_and_a_cuda_graph_compute_the_block():
    """The last test, as a capture that fails spoils the process."""
    if DEVICE == "cpu":
        pytest.skip("streams and CUDA graphs need a GPU")
    layer, y_gradient = layer_of(CASE), on_device(CASE["y_gradient"])
    x = torch.zeros_like(X, requires_grad=True)

    def block():
        y = layer(x)
        gradients = torch.autograd.grad((y * y_gradient).sum() + layer.aux_loss, [x, *layer.parameters()])
        results = {"y": y.detach(), "aux_loss": layer.aux_loss.detach()}
        return results | dict(zip(["x", *NAMES], gradients, strict=True))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        block()
        torch.cuda._sleep(10**8)  # a layer that ignored the stream would then read the zeros
        x.detach().copy_(X)
        assert_block(block(), CASE)
        x.detach().zero_()
    with torch.cuda.graph(graph, stream=stream):
        results = block()
    x.detach().copy_(X)
    graph.replay()
    assert_block(results, CASE)
