"""Imported for its effect, by the processes that we start: the command line, and a private Ray's workers.

They spend seconds importing torch and Ray, a quarter of it in garbage collections that find nothing.
"""

import gc

gc.set_threshold(200_000, 20, 20)
