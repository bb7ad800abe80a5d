"""The model and the training step do not depend on the ranks, the device or the transport.

One launch runs all the cases for a number of ranks, and the tests read its results. The reference is one CPU
rank, which tests/peers holds to transformers. A GPU replays the reference's routing.
"""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.experiments.model.cases import (
    AGREEING,
    NARROWED,
    ON_A_CROWDED_GPU,
    OTHERS,
    RECOMPUTED,
    STARVED_EXPERT,
    in_turn,
    on_one_rank,
    replaying,
)
from tests.experiments.model.driver import (
    ON_GPU,
    TOLERANCE,
    Array,
    Case,
    Launch,
    Launcher,
    Result,
    Tensors,
    assert_close,
    assert_same_bits,
    relative_error,
)

GPU_WORLDS = [
    *(pytest.param(world, marks=pytest.mark.gpu) for world in ("1-nccl", "3-nccl")),
    *(pytest.param(world, marks=pytest.mark.gpu_long) for world in ("2-nccl", "8-nccl", "2-mpi")),
]
WORLDS = GPU_WORLDS if ON_GPU else ["1-mpi", "2-mpi", "3-mpi", "4-mpi", "8-mpi"]


@pytest.fixture(scope="module")
def reference(launcher: Launcher) -> Launch:
    cases = {name: on_one_rank(case) for name, case in AGREEING.items()}
    in_one_micro_batch = {
        f"{name}_routing": replace(case, micro_batch_sequences=0) for name, case in cases.items()
    }
    return launcher(cases | in_one_micro_batch | {name: OTHERS[name] for name in ("drawn", "generation")})


@pytest.fixture(scope="module", params=WORLDS)
def world(request: pytest.FixtureRequest, launcher: Launcher, reference: Launch, device: str) -> Launch:
    count, transport = request.param.split("-")
    ranks = int(count)
    cases = OTHERS | AGREEING
    if ON_GPU:
        cases |= {
            name: replaying(case, reference[f"{name}_routing"].routing()) for name, case in AGREEING.items()
        }
        cases["zeroed"] = replace(cases["plain"], is_poisoned=False)
    if ON_GPU and ranks == 8:
        cases = {name: case for name, case in cases.items() if name in ON_A_CROWDED_GPU}
    for name, case in cases.items():
        if ranks % max(case.expert_ranks, 1):
            cases[name] = replace(case, expert_ranks=1)
    # Changing the groups starts NCCL anew, so cases with the same ones run together.
    order = sorted(cases, key=lambda name: (-(cases[name].expert_ranks or ranks), name not in AGREEING))
    return launcher({name: cases[name] for name in order}, ranks, device, transport)


def result_of(world: Launch, name: str) -> Result:
    if name not in world.cases:
        pytest.skip("too slow with eight ranks on one GPU")
    return world[name]


def norm_of(tensors: Tensors) -> float:
    return float(np.sqrt(sum(np.square(values, dtype=np.float64).sum() for values in tensors.values())))


def log_sum_exp(logits: Array) -> Array:
    return np.logaddexp.reduce(logits.astype(np.float64), axis=-1)


def test_all_cases_finish_on_the_device_and_transport_asked_for(world: Launch) -> None:
    assert world.finished.returncode == 0, world.finished.stdout[-4000:]
    for results in world["plain"].by_rank:
        assert (results["device"], results["group_ranks"]) == (world.device, world.ranks)
        assert results["transport"] == world.transport
    assert world["groups_of_two"].by_rank[0]["group_ranks"] == 2 - world.ranks % 2


@pytest.mark.parametrize("name", AGREEING)
def test_loss_and_every_gradient_equal_one_ranks(world: Launch, reference: Launch, name: str) -> None:
    result, expected = result_of(world, name), reference[name]
    assert_close(result.tensors("gradients"), expected.tensors("gradients"), TOLERANCE)
    assert result.scalars()["loss"] == pytest.approx(expected.scalars()["loss"], rel=TOLERANCE / 10)
    for scalar in ("z_loss", "gradient_norm", *(["balance_loss"] if result.case.balance_loss else [])):
        assert result.scalars()[scalar] == pytest.approx(expected.scalars()[scalar], rel=TOLERANCE), scalar
    choices = reference[f"{name}_routing"].routing()
    counted = [np.bincount(layer[layer >= 0], minlength=result.case.experts) for layer in choices]
    np.testing.assert_array_equal(result.load()[0], counted)
    for by_layer in ("entropies", "z_losses"):
        assert result.by_layer(by_layer) == pytest.approx(expected.by_layer(by_layer), rel=TOLERANCE)


def test_routing_differs_from_one_ranks_only_at_near_ties(world: Launch, reference: Launch) -> None:
    """On a GPU each layer has the reference's routing before it, so that one flip does not cause more."""
    logits, expected = result_of(world, "plain").logits(), reference["plain"].logits()
    assert relative_error(logits, expected) < TOLERANCE
    chosen = np.argsort(-logits, kind="stable")[..., :2]
    best = np.take_along_axis(expected, reference["plain"].routing(), axis=-1)
    shortfall = np.abs(best - np.take_along_axis(expected, chosen, axis=-1))
    assert shortfall.max() <= 4 * TOLERANCE * expected.std()


def test_routers_choose_their_largest_logits(world: Launch) -> None:
    result = result_of(world, "free_routing")
    np.testing.assert_array_equal(result.routing(), np.argsort(-result.logits(), kind="stable")[..., :2])


@pytest.mark.parametrize("name", ["to_first_rank", "to_last_rank"])
def test_every_token_to_one_rank_runs_in_rounds_and_recomputes(world: Launch, name: str) -> None:
    rounds, unsaved = np.array(result_of(world, name).by_rank[0]["rounds"]).T
    if world.ranks == 1:
        assert (rounds.tolist(), unsaved.tolist()) == ([1, 1], [0, 0])
    else:
        assert rounds.min() > 1
        assert 0 < unsaved.sum() < rounds.sum()


def test_spare_memory_saves_the_rounds(world: Launch) -> None:
    assert result_of(world, "to_first_rank_with_room").by_rank[0]["rounds"] == [[1, 0], [1, 0]]


@pytest.mark.parametrize("name", ["to_first_rank", "one_sequence"])
def test_a_step_finishes_when_a_rank_gets_no_rows_or_has_no_sequence(world: Launch, name: str) -> None:
    result = result_of(world, name)
    assert result.scalars()["is_finite"]
    assert (result.load().sum(axis=-1) == result.case.batch * result.case.context * result.case.top_k).all()


def test_an_expert_that_loses_its_rows_gets_a_gradient_of_exactly_zero(world: Launch) -> None:
    result = result_of(world, "starved")
    before, after = result.tensors("gradients", 0), result.tensors("gradients", 1)
    for name in ("layers.0.up", "layers.0.down", "layers.1.up", "layers.1.down"):
        assert before[name][STARVED_EXPERT].any()
        assert [expert for expert in range(8) if not after[name][expert].any()] == [STARVED_EXPERT]


@pytest.mark.parametrize(
    ("poisoned", "zeroed"),
    [("plain", "zeroed"), ("capacity", "zeroed_capacity"), ("to_first_rank", "zeroed_to_first_rank")],
)
def test_buffers_full_of_nan_give_the_same_bits_as_zeroed_ones(
    world: Launch, poisoned: str, zeroed: str
) -> None:
    assert_same_bits(
        result_of(world, poisoned).tensors("gradients"), result_of(world, zeroed).tensors("gradients")
    )
    assert world[poisoned].scalars() == world[zeroed].scalars()


@pytest.mark.parametrize("name", ["plain", "groups_of_two", "groups_of_one"])
def test_the_clipping_norm_counts_every_weight_once(world: Launch, name: str) -> None:
    result = result_of(world, name)
    assert result.scalars()["gradient_norm"] == pytest.approx(norm_of(result.tensors("gradients")), rel=1e-5)


def test_top_1_router_gradient_is_not_zero_and_matches_finite_differences(
    launcher: Launcher, reference: Launch
) -> None:
    step = 0.02
    gradients = reference["top_1"].tensors("gradients")
    names = ["layers.0.router", "layers.1.router"]

    def moved(name: str, distance: float) -> Case:
        def edit(weights: Tensors, tokens: Array) -> None:
            weights[name] += distance * gradients[name] / np.linalg.norm(gradients[name])

        return replace(replaying(AGREEING["top_1"], reference["top_1"].routing()), edit=edit)

    assert all(np.linalg.norm(gradients[name]) > 1e-3 for name in names)
    losses = launcher({f"{name}{sign}": moved(name, sign * step) for name in names for sign in (1, -1)})
    for name in names:
        slope = (losses[f"{name}1"].scalars()["loss"] - losses[f"{name}-1"].scalars()["loss"]) / (2 * step)
        assert slope == pytest.approx(np.linalg.norm(gradients[name]), rel=1e-2)


def test_even_routing_has_a_balance_loss_of_one(world: Launch) -> None:
    result = result_of(world, "even")
    assert (result.routing() == in_turn(result.case)).all()
    assert result.scalars()["balance_loss"] == pytest.approx(1, rel=1e-5)


def test_opposite_skews_in_two_layers_do_not_cancel_in_the_balance_loss(world: Launch) -> None:
    result = result_of(world, "skewed")
    logits = result.logits()
    probabilities = np.exp(logits - log_sum_exp(logits)[..., np.newaxis]).mean(axis=1)
    shares = result.load()[0] / result.routing()[0].size
    by_layer = 8 * (shares * probabilities).sum(axis=-1).mean()
    pooled = 8 * (shares.mean(axis=0) * probabilities.mean(axis=0)).sum()
    assert by_layer > pooled + 0.5
    assert result.scalars()["balance_loss"] == pytest.approx(by_layer, rel=1e-5)
    assert result.scalars()["z_loss"] == pytest.approx(np.square(log_sum_exp(logits)).mean(), rel=1e-5)


def test_equal_logits_choose_the_lowest_experts(world: Launch) -> None:
    result = result_of(world, "equal_logits")
    assert (result.routing()[0] == [0, 1, 2]).all()
    assert result.scalars()["is_finite"]


def test_nan_logits_choose_distinct_experts_and_change_no_weight(world: Launch) -> None:
    result = result_of(world, "nan_logits")
    routing = result.routing()
    assert np.isin(routing, range(8)).all()
    assert (routing[..., 0] != routing[..., 1]).all()
    assert not result.scalars()["is_finite"]
    assert_same_bits(result.tensors("weights", 1), result.tensors("weights", 0))


def test_a_non_finite_step_and_the_one_queued_after_it_change_nothing(world: Launch) -> None:
    result = result_of(world, "not_finite")
    assert [result.scalars(step)["is_finite"] for step in (1, 2, 3)] == [True, False, False]
    assert np.isfinite([result.scalars(3)["loss"], result.scalars(3)["gradient_norm"]]).all()
    assert relative_error(result.tensors("weights", 1)["head"], result.tensors("weights", 0)["head"]) > 1e-2
    assert_same_bits(result.tensors("weights", 2), result.tensors("weights", 1))
    for moments in ("first_moments", "second_moments"):
        assert_same_bits(result.tensors(moments, 1), result.tensors(moments, 0))


@pytest.mark.parametrize(
    "name", ["softmax_with_bias", "sigmoid_with_bias_and_accumulation", "capacity_with_bias"]
)
def test_the_bias_steps_against_the_choices_of_all_ranks_and_micro_batches(world: Launch, name: str) -> None:
    result = result_of(world, name)
    chosen = result.load()[0] + result.dropped()[0]
    direction = np.sign(chosen.mean(axis=-1, keepdims=True) - chosen).astype(np.float32)
    assert {-1, 1} <= set(direction.ravel())
    np.testing.assert_array_equal(result.bias()[0], result.case.bias() + np.float32(0.01) * direction)


def test_a_non_finite_step_and_the_one_after_it_leave_the_bias_alone(world: Launch) -> None:
    result = result_of(world, "bias_not_finite")
    after_first, after_third = result.bias()
    assert (after_first != result.case.bias()).any()
    np.testing.assert_array_equal(after_third, after_first)


def test_10_tokens_and_top_2_of_4_at_capacity_1_keep_5_for_an_expert(world: Launch) -> None:
    result = result_of(world, "capacity_of_five")
    assert result.load()[0].tolist() == result.dropped()[0].tolist() == [[5, 0, 0, 5]] * 2


@pytest.mark.parametrize("name", ["capacity", "capacity_with_bias"])
def test_each_rank_drops_what_passes_its_own_capacity(world: Launch, name: str) -> None:
    result = result_of(world, name)
    case = result.case
    kept, chosen = np.zeros((2, case.layers, case.experts), int)
    by_sequence = result.routing().reshape(case.layers, case.batch, -1)
    for own in np.array_split(by_sequence, world.ranks, axis=1):
        counts = np.array([np.bincount(layer.ravel(), minlength=case.experts) for layer in own])
        chosen += counts
        kept += np.minimum(counts, math.ceil(own[0].size * case.capacity_factor / case.experts))
    assert (kept < chosen).any()
    np.testing.assert_array_equal(result.load()[0], kept)
    np.testing.assert_array_equal(result.dropped()[0], chosen - kept)


@pytest.mark.skipif(not ON_GPU, reason="tests/peers holds the CPU's drops to PyTorch")
def test_gradients_with_drops_equal_those_of_as_many_cpu_ranks(world: Launch, launcher: Launcher) -> None:
    result = result_of(world, "capacity")
    expected = launcher({"capacity": replaying(result.case, result.routing())}, world.ranks)["capacity"]
    assert_close(result.tensors("gradients"), expected.tensors("gradients"), TOLERANCE)


def test_experts_that_choose_give_a_token_from_none_to_many_of_them(reference: Launch) -> None:
    assert {0, 1, 2, 3, 4} <= set((reference["expert_choice"].routing() >= 0).sum(axis=-1).ravel())
    assert (reference["expert_choice_of_40"].routing() >= 0).sum(axis=-1).max() > 32  # top-k's limit


@pytest.mark.parametrize("name", ["drawn", "drawn_in_groups"])
def test_experts_start_different_and_the_same_as_on_one_rank(
    world: Launch, reference: Launch, name: str
) -> None:
    weights = result_of(world, name).tensors("weights")
    assert_close(weights, reference["drawn"].tensors("weights"), 1e-5 if ON_GPU else 0)
    for kind in ("up", "down"):
        experts = np.concatenate([weights[f"layers.{layer}.{kind}"].reshape(4, -1) for layer in (0, 1)])
        assert np.abs(np.corrcoef(experts) - np.eye(8)).max() < 0.1


@pytest.mark.parametrize("name", RECOMPUTED)
def test_recomputation_changes_no_bit_and_counts_routing_once(world: Launch, name: str) -> None:
    result, expected = result_of(world, f"recomputed_{name}"), result_of(world, f"stored_{name}")
    assert all(rounds == unsaved for rounds, unsaved in result.by_rank[0]["rounds"])
    assert result.scalars()["is_finite"]
    assert_same_bits(result.tensors("gradients"), expected.tensors("gradients"))
    assert result.scalars() == expected.scalars()
    np.testing.assert_array_equal(result.load(), expected.load())
    np.testing.assert_array_equal(result.dropped(), expected.dropped())


@pytest.mark.parametrize("name", NARROWED)
def test_only_gradients_that_travel_are_rounded_to_bf16(world: Launch, name: str) -> None:
    result, expected = result_of(world, f"bf16_{name}"), result_of(world, f"fp32_{name}").tensors("gradients")
    gradients = result.tensors("gradients")
    assert_close(gradients, expected, 2**-8)
    has_groups = result.by_rank[0]["group_ranks"] < world.ranks
    for tensor, travels in {"layers.1.qkv": world.ranks > 1, "layers.1.up": has_groups}.items():
        assert (relative_error(gradients[tensor], expected[tensor]) > 1e-4) == travels, tensor


@pytest.mark.parametrize("name", ["adamw", "adamw_in_groups", "adamw_with_bf16", "drawn_in_groups"])
def test_every_replica_computes_with_the_latest_weights(world: Launch, name: str) -> None:
    result = result_of(world, name)
    for dump in range(result.case.steps + 1):
        weights = result.tensors("weights", dump)
        is_multiplied = {name: "norm" not in name for name in weights}
        is_multiplied["embedding"] = result.case.tied_embeddings
        for bits in (weights[name].view(np.uint32) for name in weights if ON_GPU and is_multiplied[name]):
            bits[...] = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        assert_same_bits(result.tensors("operands", dump), weights)


@pytest.mark.parametrize("case_name", ["adamw", "adamw_in_groups", "adamw_with_bf16"])
def test_clipped_steps_equal_adamw_stated_in_numpy(world: Launch, case_name: str) -> None:
    result = result_of(world, case_name)
    case = result.case
    start = {name: values.astype(np.float64) for name, values in case.inputs()[0].items()}
    weights = dict(start)
    means = {name: np.zeros_like(values) for name, values in start.items()}
    squares = dict(means)
    for step in (1, 2, 3):
        gradients = result.tensors("gradients", step - 1)
        scale = case.clip / (norm_of(gradients) + 1e-6)
        assert scale < 0.9
        for name, gradient in gradients.items():
            clipped = scale * gradient.astype(np.float64)
            means[name] = 0.9 * means[name] + 0.1 * clipped
            squares[name] = case.beta2 * squares[name] + (1 - case.beta2) * clipped**2
            direction = (
                means[name] / (1 - 0.9**step) / (np.sqrt(squares[name] / (1 - case.beta2**step)) + 1e-8)
            )
            decay = 0 if name.endswith("norm") else case.weight_decay
            weights[name] = weights[name] - case.learning_rate * (direction + decay * weights[name])
    got = result.tensors("weights", 3)
    assert_close({n: got[n] - start[n] for n in start}, {n: weights[n] - start[n] for n in start}, 1e-4)
    assert_close(result.tensors("first_moments", 2), means, 1e-4)
    assert_close(result.tensors("second_moments", 2), squares, 1e-4)


def test_a_second_run_gives_the_same_bits(world: Launch, launcher: Launcher) -> None:
    """In the same processes, and on three ranks also in new ones."""
    assert_same_bits(
        result_of(world, "adamw_again").tensors("weights", 3), world["adamw"].tensors("weights", 3)
    )
    if world.ranks == 3:
        again = launcher({"adamw": OTHERS["adamw"]}, world.ranks, world.device, world.transport)
        assert_same_bits(again["adamw"].tensors("weights", 3), world["adamw"].tensors("weights", 3))


def test_the_key_value_cache_gives_the_logits_of_a_full_pass(world: Launch, reference: Launch) -> None:
    def by_position(result: Result, name: str) -> Tensors:
        rows = result.read(name, 0).reshape(-1, result.case.vocab)
        return {f"position {position}": row for position, row in zip(result.case.scored, rows, strict=True)}

    result = result_of(world, "generation")
    assert_close(by_position(result, "cached"), by_position(result, "uncached"), TOLERANCE)
    assert_close(by_position(result, "cached"), by_position(reference["generation"], "uncached"), TOLERANCE)


@pytest.mark.parametrize("name", ["evaluation", "evaluation_after_training"])
def test_evaluation_sums_the_losses_of_its_targets_without_dropout(
    world: Launch, reference: Launch, name: str
) -> None:
    result = result_of(world, name)
    logits = reference["generation"].read("uncached", 0).reshape(-1, result.case.vocab)
    targets = result.case.inputs()[1][0, 0, np.array(result.case.scored) + 1]
    expected = (log_sum_exp(logits) - logits[np.arange(len(targets)), targets]).sum()
    sums = [result.read("evaluated", rank, np.float64).item() for rank in range(world.ranks)]
    assert sums == pytest.approx([0] * (world.ranks - 1) + [expected], rel=TOLERANCE / 4)


def test_a_forced_routing_that_repeats_an_expert_is_refused(launcher: Launcher) -> None:
    finished = launcher({"twice": Case(force=lambda _: np.array([1, 1]))}).finished
    assert finished.returncode != 0
    assert "names expert 1 twice" in finished.stdout
