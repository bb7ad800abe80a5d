"""Links as predict reads them: names, nccl-tests, p2pBandwidthLatencyTest and nvbandwidth."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tests.support.folders import SHARED
from tests.support.predicting import Predictor

SAMPLES = SHARED / "samples"
CASES = SAMPLES.parent / "cases"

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


def nvbandwidth(test: str, *matrices: tuple[str, float]) -> str:
    """A test on two GPUs; each matrix is the word that its title adds, and its figure."""
    engine, text = test[-2:].upper(), f"Running {test}.\n"
    for word, rate in matrices:
        is_peers = test.startswith("device_to_device")
        rows = "GPU" if is_peers else "CPU"
        text += f"memcpy {engine} {rows}(row) <-> GPU(column) {word} bandwidth (GB/s)\n   0    1\n"
        text += (
            f" 0  N/A  {rate:.2f}\n 1  {rate:.2f}  N/A\n" if is_peers else f" 0  {rate:.2f}  {rate + 5:.2f}\n"
        )
        text += f"\nSUM {test}{word and '_' + word.lower()} {2 * rate:.2f}\n\n"
    return text


NV_BANNER = "nvbandwidth Version: v0.8\nDevice 0: Some Card\nDevice 1: Some Card\n\n"
NV_PEERS = "device_to_device_bidirectional_memcpy_"
NV_HOST = (
    NV_BANNER
    + nvbandwidth("host_to_device_memcpy_ce", ("", 26))
    + nvbandwidth("host_to_device_bidirectional_memcpy_ce", ("", 20))
    + nvbandwidth("device_to_host_bidirectional_memcpy_ce", ("", 16))
    + nvbandwidth("all_to_host_bidirectional_memcpy_ce", ("", 9))
)
NV_LOG = (
    NV_HOST
    + nvbandwidth("device_to_device_memcpy_write_ce", ("", 27))
    + nvbandwidth(NV_PEERS + "read_ce", ("Read1", 22), ("Read2", 22), ("Total", 44))
    + nvbandwidth(NV_PEERS + "write_ce", ("Write1", 25), ("Write2", 25), ("Total", 50))
    + nvbandwidth(NV_PEERS + "write_sm", ("Write1", 21), ("Write2", 21), ("Total", 42))
)
OWN = {"own nccl-tests log": NCCL_LOG, "own p2p output": P2P_LOG, "own nvbandwidth output": NV_LOG}

# A link is (ranks, GB/s, seconds), read off the file by eye; a refusal is words of its reason.
EXPECTED: dict[str, Any] = {
    "own nccl-tests log": (4, 3.0, 25e-6),
    "own p2p output": (3, 2.0, 30e-6),
    "own nvbandwidth output": (2, 0.87 * 25, 20e-6),
    "../cases/nvbandwidth/out.txt": (2, 0.87 * 25, 20e-6),
    "../cases/p2p-no-connectivity/paste.txt": (2, 0.87 * 50, 20e-6),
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


def figures(predict: Predictor, link: object) -> tuple[int, float, float]:
    (found,) = predict.answer("--ranks 2 --expert-ranks 1 --link", link)["links"]
    return found["measured_ranks"], found["bus_gb_per_s"], found["latency_seconds"]


@pytest.mark.parametrize("name", EXPECTED)
def test_output_is_read_however_it_was_pasted(predict: Predictor, tmp_path: Path, name: str) -> None:
    text = OWN.get(name)
    if text is None and not (SAMPLES / name).exists():
        pytest.skip(f"there is no ../shared/samples/{name}")
    for paste in PASTES if text else ("as saved", "single spaces", "in a post"):
        (tmp_path / "pasted").write_bytes(PASTES[paste](text or (SAMPLES / name).read_text()))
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
        ("D\\D 0 1\n0 800.00 9.00\n1 9.00 800.00\n", "lacks the title"),
        (nvbandwidth("device_to_device_memcpy_read_ce", ("", 26)), "both ways at once"),
        (NV_BANNER + "Waived:\n", "both ways at once"),
        (NV_LOG[: NV_LOG.index(" 1  25.00")], "row for GPU 1"),
        (nvbandwidth(NV_PEERS + "read_ce", ("", 0)), "no rate between GPUs 0 and 1"),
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
    assert figures(predict, tmp_path / "log") == pytest.approx((4, 3.0, 25e-6), rel=0.003)
    (tmp_path / "log").write_bytes(each_line(lambda line: f"[1,0]<stdout>: {line}")(NCCL_LOG))
    assert figures(predict, tmp_path / "log") == pytest.approx((4, 3.0, 25e-6), rel=0.003)


def nccl_run(name: str, ranks: int, bus: float, heading: bool = True, values: str = "float none") -> str:
    """Two sizes, at a bus bandwidth that follows nccl-tests' formula for the collective."""
    share = (ranks - 1) / ranks * (2 if name == "all_reduce" else 1)
    values = values.replace("none", "sum") if name == "all_reduce" else values
    lines = [f"$ ./{name}_perf -g {ranks}", "# Using devices"]
    lines += [
        f"#  Rank {rank} Group 0 Pid 7 on rig device {rank} [0x0{rank}] Some Card" for rank in range(ranks)
    ]
    rows = [
        f"{size} {size // 4} {values} -1 {size * share / bus / 1e3:.1f} {bus / share:.2f} {bus:.2f} 0"
        for size in (2**24, 2**28)
    ]
    return "\n".join([*lines * heading, *rows, ""])


def p2p_part(title: str, figure: float, heading: str = "D\\D 0 1\n") -> str:
    return f"{title} Matrix\n{heading}0 840.00 {figure:.2f}\n1 {figure:.2f} 840.00\n"


OFF, ON = "Bidirectional P2P=Disabled Bandwidth", "Bidirectional P2P=Enabled Bandwidth"


def links_of(answer: dict[str, Any]) -> list[tuple[str, int, float]]:
    """What follows the file's name, the GPUs, and the likely bus bandwidth."""
    return [
        (Path(link["link"]).name.removeprefix("log"), link["measured_ranks"], round(link["bus_gb_per_s"], 1))
        for link in answer["links"]
    ]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([nccl_run("all_reduce", 4, 4), nccl_run("all_reduce", 4, 24)], [(":1", 4, 4), (":2", 4, 24)]),
        ([nccl_run("alltoall", 4, 4), nccl_run("alltoall", 4, 24, False)], [(":1", 4, 4), (":2", 4, 24)]),
        ([nccl_run("all_reduce", 2, 40), nccl_run("all_reduce", 4, 4, False)], [("", 2, 40), ("", 4, 4)]),
        ([nccl_run("all_reduce", 4, 5), nccl_run("alltoall", 4, 4)], [("", 4, 4)]),
        (
            [
                nccl_run(name, 4, bus)
                for name, bus in [("all_reduce", 5), ("alltoall", 4), ("all_reduce", 25), ("alltoall", 24)]
            ],
            [(":1", 4, 4), (":2", 4, 24)],
        ),
        (
            [nccl_run("alltoall", 4, 4) + nccl_run("alltoall", 4, 5, False, "half none")],
            [("", 4, 4)],
        ),  # -d all
        (
            [p2p_part(OFF, 16) + p2p_part(ON, 16), p2p_part(OFF, 16) + p2p_part(ON, 40)],
            [(":1", 2, 8), (":2", 2, 17.4)],
        ),
        ([p2p_part(ON, 16), p2p_part(OFF, 16) + p2p_part(ON, 40)], [(":1", 2, 8), (":2", 2, 17.4)]),
        ([P2P_LOG, p2p_part(ON, 16)], [("", 3, 2), ("", 2, 8)]),
        ([NV_HOST, NV_LOG.replace("25.00", "20.00")], [(":1", 2, 7.2), (":2", 2, 17.4)]),
        ([p2p_part(ON, 16), NCCL_LOG, NV_HOST], [(":1", 2, 8), (":2", 4, 3), (":3", 2, 7.2)]),
    ],
)
def test_every_run_in_a_paste_is_used(
    predict: Predictor, tmp_path: Path, parts: list[str], expected: Any
) -> None:
    (tmp_path / "log").write_text("\nAnd then:\n".join(parts))
    answer = predict.answer("--link", tmp_path / "log")
    assert links_of(answer) == expected
    assert {row["link"] for row in answer["predictions"]} == {link["link"] for link in answer["links"]}


def test_each_rank_count_takes_the_run_on_as_many_gpus_or_the_next_above(
    predict: Predictor, tmp_path: Path
) -> None:
    runs = {2: nccl_run("all_reduce", 2, 40), 4: nccl_run("all_reduce", 4, 4)}
    (tmp_path / "log").write_text(runs[2] + runs[4])
    rows = predict.answer("--ranks 2,3,4,8 --stages 1 --expert-ranks 1 --link", tmp_path / "log")[
        "predictions"
    ]
    for row, gpus in zip(rows, (2, 4, 4, 4), strict=True):
        (tmp_path / "alone").write_text(runs[gpus])
        assert row["step_seconds"] == predict.seconds(
            f"--ranks {row['ranks']} --stages 1 --expert-ranks 1 --link", tmp_path / "alone"
        )


def test_one_run_can_be_chosen_and_one_that_is_left_out_is_named(predict: Predictor, tmp_path: Path) -> None:
    broken = NCCL_LOG.replace("0 OK", "3 FAILED")
    (tmp_path / "log").write_text(nccl_run("alltoall", 4, 4) + broken + nccl_run("alltoall", 4, 24))
    answer = predict.answer("--link", f"{tmp_path}/log:2")
    assert links_of(answer) == [(":2", 4, 24)]
    assert "left out: nccl-tests from line 17, as it reports wrong values" in answer["measured"][-1]
    assert "from 1 to 2" in predict.refusal("--link", f"{tmp_path}/log:3")


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("nccl-2-then-4.log", "--ranks 4", [(4, 4.0)]),
        ("nccl.log", "", [(4, 4.0), (4, 24.0)]),
        ("p2p.txt", "", [(2, 8.3), (2, 22.6)]),
    ],
)
def test_shared_pastes_of_two_runs(predict: Predictor, name: str, options: str, expected: Any) -> None:
    path = CASES / "two-runs-in-one-paste" / name
    if not path.exists():
        pytest.skip("there is no ../shared/cases")
    assert [link[1:] for link in links_of(predict.answer(f"{options} --link", path))] == expected


@pytest.mark.parametrize(
    ("text", "measured", "assumed"),
    [
        (p2p_part(OFF, 9) + p2p_part(ON, 100), "with peer access: 50 GB/s each way", "no latency"),
        (p2p_part(OFF, 9, "") + p2p_part(ON, 100, ""), "with peer access: 50 GB/s each way", "no latency"),
        (p2p_part(OFF, 16.7) + p2p_part(ON, 17), "without peer access: 8.5 GB/s each way", "no latency"),
        (
            "Device=0 CAN Access Peer Device=1\nDevice=1 CAN Access Peer Device=0\n" + p2p_part(ON, 12),
            "with peer access: 6 GB/s each way",
            "0.87",
        ),
        (
            p2p_part(ON, 12) + p2p_part("P2P=Enabled Latency", 1.5),
            "with peer access: 6 GB/s each way; 1.5 us",
            "0.87",
        ),
        (
            p2p_part(ON, 12),
            "at a time: 6 GB/s each way",
            "were without peer access, which the output does not show",
        ),
        (
            p2p_part(ON, 100),
            "at a time: 50 GB/s each way",
            "were with peer access, which the output does not show",
        ),
        # nvbandwidth gives one way, but for a total, and for a kernel's copies in its older versions.
        (nvbandwidth(NV_PEERS + "write_ce", ("", 25)), "25 GB/s each way", "no latency"),
        (nvbandwidth(NV_PEERS + "write_ce", ("Total", 50)), "25 GB/s each way", "no latency"),
        (nvbandwidth(NV_PEERS + "write_sm", ("", 50)), "25 GB/s each way", "no latency"),
        (nvbandwidth(NV_PEERS + "write_sm", ("", 50)).partition("\n")[2], "25 GB/s each way", "no latency"),
        (nvbandwidth(NV_PEERS + "read_sm", ("Read1", 25)), "25 GB/s each way", "no latency"),
        (NV_HOST + "Waived:\n", "and the host, a card at a time: at least 16 GB/s each way", "at 0.45 of"),
    ],
)
def test_what_a_paste_of_copies_shows_is_told_from_what_is_assumed(
    predict: Predictor, tmp_path: Path, text: str, measured: str, assumed: str
) -> None:
    (tmp_path / "log").write_text(text)
    answer = predict.answer("--link", tmp_path / "log")
    assert answer["measured"][-1].endswith(measured)
    assert assumed in next(line for line in answer["assumed"] if line.startswith(str(tmp_path)))


def test_a_test_that_sends_all_of_its_size_does_not_tell_its_ranks(
    predict: Predictor, tmp_path: Path
) -> None:
    """As sendrecv_perf does. The rates of an all-to-all on very many ranks would round alike."""
    for rate in (1.09, 7.8):
        (tmp_path / "log").write_text(
            f"16777216 4194304 float none -1 {16777.216 / rate:.1f} {rate} {rate} 0\n"
        )
        assert "on an unknown number of GPUs" in predict.answer("--link", tmp_path / "log")["measured"][-1]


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
        ("pcie4x16", 16.8 / 2),  # these three as their owners measured them, both ways at once
        ("pcie3x16", 8.75 / 2),
        ("pcie4x8", 4.6),
        ("pcie4x4", 4.6 / 2),
        ("PCIe4.0x16+p2p+nvlink", 0.75 * 31.5),
        ("pcie5x1+p2p", 0.75 * 3.94),
        ("6GB/s", 6),
        ("400 Mbit/s", 0.05),
    ],
)
def test_a_name_gives_its_rate(predict: Predictor, name: str, rate: float) -> None:
    assert figures(predict, name)[1] == pytest.approx(rate, rel=0.03)
