"""The same as `raytrain-neuro tune`. Try: python tune.py --space mtm"""

import sys

from raytrain_neuro.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["tune", *sys.argv[1:]]))
