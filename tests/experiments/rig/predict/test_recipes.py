"""The presets for two rigs of RTX 3090s, and the predictions that docs/rig.md gives for them."""

import re
from pathlib import Path

import pytest

from tests.support.command import Moerig

BASE_RUN = Path(__file__).parent / "base_run"
LAYOUT = ("stages", "expert_ranks", "micro_batch", "in_flight", "slack", "stage_layers", "recompute")


@pytest.mark.parametrize(
    ("preset", "link", "mesh", "active", "tokens", "least_speedup", "fits_one_card"),
    [
        ("base-risers --wire fp8", "pcie3x1", (3, 3, 1), 219e6, 96 * 1024, 2.4, True),
        ("3b-pairs", "pcie4x16+nvlink", (8, 4, 2), 1e9, 131_072, 6.3, False),
    ],
)
def test_a_preset_fits_its_rig_and_is_predicted_to_use_it_well(
    moerig: Moerig,
    preset: str,
    link: str,
    mesh: tuple[int, int, int],
    active: float,
    tokens: int,
    least_speedup: float,
    fits_one_card: bool,
) -> None:
    plan = moerig.json(f"train --preset {preset} --device cuda --dry-run")
    assert plan["fits"] and not plan["recompute"]
    assert (plan["ranks"], plan["stages"], plan["expert_ranks"]) == mesh
    assert plan["active_parameters"] == pytest.approx(active, rel=0.03)

    answer = moerig.json(
        f"predict --preset {preset} --link {link} --stages {mesh[1]} --expert-ranks {mesh[2]}"
    )
    (row,), (alone,) = answer["predictions"], answer["one_card"]
    assert [row[key] for key in LAYOUT] == [plan[key] for key in LAYOUT]
    assert row["memory_bytes"] == plan["peak_bytes"]
    assert row["hours_per_billion_tokens"] == pytest.approx(row["step_seconds"] / 3600 * 1e9 / tokens)
    assert least_speedup <= alone["step_seconds"] / row["step_seconds"] < mesh[0]
    assert (answer["fewest_ranks"] == 1) == fits_one_card


def test_by_the_supplied_trace_stages_make_x1_risers_pay_as_far_as_the_middle_one_allows(
    moerig: Moerig,
) -> None:
    answer = moerig.json(f"predict {BASE_RUN} --card rtx3090 --link pcie3x1 --ranks 1,3 --batch 96")
    one, three = answer["advice"]
    alone, exact, rounded = one["best"]["step_seconds"], three["same_loss"], three["best"]
    assert alone == answer["one_card"][0]["step_seconds"]
    assert (rounded["stages"], rounded["wire"]) == (3, "fp8") and 2.4 <= alone / rounded["step_seconds"] < 3
    middle_seconds = 2 * 96 * 1024 * 768 * 2 / (0.29 * 0.985e9)  # it sends the residual both ways, in bf16
    assert middle_seconds < exact["step_seconds"] < 1.1 * middle_seconds
    assert all(row["speedup"] < 1 for row in answer["predictions"] if (row["ranks"], row["stages"]) == (3, 1))


def test_advice_that_beats_the_best_row_is_explained_and_train_takes_its_flags(moerig: Moerig) -> None:
    text = moerig.output("predict --preset base --batch 96 --ranks 3 --link pcie3x1").decode()
    assert "without timing the links, so the advice may be faster" in text
    (flags,) = re.findall(r"same loss .* s  (--.*)", text)
    plan = moerig.json(f"train --preset base --batch 96 --device cuda --dry-run {flags}")
    assert plan["fits"] and f"--stages 3 --expert-ranks 1 --micro-batch {plan['micro_batch']} " in flags
