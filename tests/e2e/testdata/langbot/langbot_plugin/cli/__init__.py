"""Stands in for the original runtime."""

import sys

if __name__ == "__main__":
    for _ in sys.stdin:
        print("the original", flush=True)
