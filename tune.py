"""The same as `raytrain-neuro tune`. Try: python tune.py --space mtm"""

from raytrain_neuro.cli.main import run_program

if __name__ == "__main__":
    run_program("tune")
