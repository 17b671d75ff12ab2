"""Train the toy K3 that --demo runs, on one CPU core. After an interruption, the same command resumes."""

import argparse
import sys
from pathlib import Path

from deltafin.errors import DeltafinError

TOOLS = Path(__file__).resolve().parents[1]
SEED = 0
ROUNDS = 225


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=TOOLS / "deltafin" / "demo", help="folder to write the model to")
    parser.add_argument("--progress", type=Path, default=TOOLS.parent / "build" / "train_demo.pt", help="resume file")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="of about 40,000 tokens each")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    from demo_training.training import train

    try:
        train(arguments.out, arguments.progress, arguments.seed, arguments.rounds)
    except (DeltafinError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted; the same command resumes.", file=sys.stderr)
        sys.exit(130)
