"""Where the files of each format are, and the command that goes on with their sweep."""

from pathlib import Path

VERSION_1 = Path(__file__).parent / "version_1"
SWEEP = (
    "sweep --layers 1 --heads 2 --kv-heads 1 --width 8 --context 8 --expert-width 8 --batch 4 --lr 0.03 "
    "--warmup 2 --eval-tokens 40 --steps 60 --eval-every 20 --data /proc/self/cwd/data.txt --ranks 1"
)
