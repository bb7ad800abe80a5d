"""Links as predict reads them: names, and the output of nccl-tests and p2pBandwidthLatencyTest."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tests.end_to_end.predicting import Predictor, train_small

SAMPLES = Path(__file__).resolve().parents[3] / "shared/samples"

NCCL_LOG = """\
$ ./build/alltoall_perf -b 1K -e 64M -f 256 -g 4
# nThread 1 nGpus 4 minBytes 1024 maxBytes 67108864 step: 256(factor) warmup iters: 5 iters: 20
# Using devices
#  Rank  0 Group  0 Pid  70 on  rig device  0 [0000:01:00] Some Card
#  Rank  1 Group  0 Pid  70 on  rig device  1 [0000:02:00] Some Card
#  Rank  2 Group  0 Pid  70 on  rig device  2 [0000:03:00] Some Card
#  Rank  3 Group  0 Pid  70 on  rig device  3 [0000:04:00] Some Card
#     size    count   type  redop  root    time  algbw  busbw #wrong    time  algbw  busbw #wrong
         0        0  float   none    -1    0.50   0.00   0.00      0    0.50   0.00   0.00    N/A
      1024       64  float   none    -1   25.00   0.04   0.03      0   24.00   0.04   0.03    N/A
    262144    16384  float   none    -1   131.1   2.00   1.50      0   131.1   2.00   1.50    N/A
  67108864  4194304  float   none    -1   16777   4.00   3.00      0   16000   4.19   3.15    N/A
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 1.13
"""

P2P_LOG = """\
P2P Connectivity Matrix
     D\\D     0     1     2
     0       1     0     0
     1       0     1     0
     2       0     0     1
Bidirectional P2P=Enabled Bandwidth Matrix (GB/s)
   D\\D     0      1      2
     0 800.00  12.00   4.00
     1  12.00 800.00   4.00
     2   4.00   4.00 800.00
P2P=Enabled Latency (P2P Writes) Matrix (us)
   GPU     0      1      2
     0   1.00  30.00  30.00
     1  30.00   1.00  30.00
     2  30.00  30.00   1.00
"""

# A link is (ranks, GB/s, seconds), read off the file by eye; a refusal is words of its reason.
EXPECTED: dict[str, Any] = {
    "own nccl-tests log": (4, 3.0, 25e-6),
    "own p2p output": (3, 2.0, 30e-6),
    "nccl-tests/2x2080ti-alltoall.log": (2, 4.61, 13.51e-6),
    "nccl-tests/2x2080ti-four-tests.log": (2, 4.00, 12.25e-6),
    "nccl-tests/8xa100-alltoall-old-format.log": (8, 224.31, 89e-6),
    "nccl-tests/5090-allgather-new-format.log": "share one GPU",
    "nccl-tests/5090-allreduce-truncated.log": "one rank",
    "p2p/2x3090-no-p2p.txt": (2, 16.53 / 2, 20e-6),
    "p2p/4x3090-no-p2p.txt": (4, 8.74 / 2, 20e-6),
    "p2p/8x4090-p2p-patched-driver.txt": (8, 0.87 * 43.6 / 2, 20e-6),
}


def each_line(change: Callable[[str], str]) -> Callable[[str], bytes]:
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines()).encode()


PASTES: dict[str, Callable[[str], bytes]] = {
    "as saved": str.encode,
    "Windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old line ends": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "single spaces": each_line(lambda line: " ".join(line.split())),
    "tabs": each_line(lambda line: re.sub(" +", "\t", line)),
    "no-break spaces": each_line(lambda line: line.replace(" ", "\u00a0")),
    "quoted": each_line(lambda line: f"> {line}"),
    "double spaced": each_line(lambda line: f"{line}\n"),
    "without hashes": each_line(lambda line: line.lstrip("#")),
    "decimal commas": each_line(lambda line: re.sub(r"(\d)\.(\d)", r"\1,\2", line)),
    "in a post": lambda text: f"My 2 cards, 24 GB each:\n```\n{text}\n```\nIs 4.5 GB/s 2 slow?\n".encode(),
}


@pytest.fixture(scope="module")
def predict(build: Path, tmp_path_factory: pytest.TempPathFactory) -> Predictor:
    return Predictor(build / "moerig", train_small(build, tmp_path_factory.mktemp("links")))


def figures(predict: Predictor, link: object) -> tuple[int, float, float]:
    (found,) = predict.answer("--ranks 2 --link", link)["links"]
    return found["measured_ranks"], found["bus_gb_per_s"], found["latency_seconds"]


@pytest.mark.parametrize("name", EXPECTED)
def test_output_is_read_however_it_was_pasted(predict: Predictor, tmp_path: Path, name: str) -> None:
    text = {"own nccl-tests log": NCCL_LOG, "own p2p output": P2P_LOG}.get(name)
    if text is None and not (SAMPLES / name).exists():
        pytest.skip(f"there is no ../shared/samples/{name}")
    for paste, change in PASTES.items():
        (tmp_path / "pasted").write_bytes(change(text or (SAMPLES / name).read_text()))
        if isinstance(EXPECTED[name], str):
            assert EXPECTED[name] in predict.refusal("--link", tmp_path / "pasted"), paste
        else:
            assert figures(predict, tmp_path / "pasted") == pytest.approx(EXPECTED[name], rel=0.003), paste


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (NCCL_LOG.replace("1 [0000:02", "0 [0000:01"), "share one GPU"),
        (NCCL_LOG.replace("3.00      0", "3.00     12"), "wrong values"),
        (NCCL_LOG.replace("0 OK", "3 FAILED"), "wrong values"),
        (NCCL_LOG.replace("alltoall", "broadcast"), "one way"),
        (NCCL_LOG.replace("16777 ", "26777 "), "line 12"),
        (NCCL_LOG[: NCCL_LOG.index("3.00")] + "3", "stops below 1 MB"),
        (NCCL_LOG[: NCCL_LOG.index("         0")], "no whole row"),
        (P2P_LOG.replace("Bidirectional", "Unidirectional"), "lacks the matrix"),
        (P2P_LOG[: P2P_LOG.index("4.00 800")], "row for GPU 2"),
        (P2P_LOG.replace("12.00", "0.00"), "is 0"),
        ("Bidirectional P2P=Enabled Bandwidth Matrix (GB/s)\nD\\D 0\n0 800.00\n", "one GPU"),
        ("\tGPU0\tGPU1\nGPU0\tX\tPHB\nGPU1\tPHB\tX\n", "--topology"),
        ("Dear all,\n", "is not a profile"),
    ],
)
def test_output_with_no_usable_figure_is_refused(
    predict: Predictor, tmp_path: Path, text: str, reason: str
) -> None:
    (tmp_path / "log").write_text(text)
    assert reason in predict.refusal("--link", tmp_path / "log")


def test_a_log_without_its_head_or_behind_a_launcher(predict: Predictor, tmp_path: Path) -> None:
    (tmp_path / "log").write_text(NCCL_LOG[NCCL_LOG.index("      1024") :])
    assert figures(predict, tmp_path / "log")[1:] == pytest.approx((3.0, 25e-6), rel=0.003)
    (tmp_path / "log").write_bytes(each_line(lambda line: f"[1,0]<stdout>: {line}")(NCCL_LOG))
    assert figures(predict, tmp_path / "log") == pytest.approx((4, 3.0, 25e-6), rel=0.003)


def test_a_slow_card_slows_only_the_ranks_that_include_it(predict: Predictor, tmp_path: Path) -> None:
    (tmp_path / "log").write_text(P2P_LOG)
    for ranks, rate in ((2, "6GB/s"), (3, "2GB/s")):
        question = f"--ranks {ranks} --expert-ranks {ranks} --batch 60000 --micro-batch 30000 --link"
        rows = [predict.row(question, link) for link in (tmp_path / "log", rate)]
        read, named = (row["step_seconds"] * row["link_share"] for row in rows)
        assert read == pytest.approx(named, rel=0.3)


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("pcie4x16", 16.8 / 2),  # these two as their owners measured them, both ways at once
        ("pcie3x16", 8.75 / 2),
        ("PCIe4.0x16+p2p+nvlink", 0.75 * 31.5),
        ("pcie5x1+p2p", 0.75 * 3.94),
        ("6GB/s", 6),
        ("400 Mbit/s", 0.05),
    ],
)
def test_names(predict: Predictor, name: str, rate: float) -> None:
    assert figures(predict, name)[1] == pytest.approx(rate, rel=0.03)
