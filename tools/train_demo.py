#!/usr/bin/env python3
"""Train the toy K3 that --demo runs, on one CPU core. After an interruption, the same command resumes."""

from demo_training.command import main

if __name__ == "__main__":
    main()
