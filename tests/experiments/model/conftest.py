"""Lets these tests import their helpers by their paths from the root."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3]))
