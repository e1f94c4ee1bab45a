"""These tests need the real server, in the environment that LABKIT_SERVER names."""

import os

if "LABKIT_SERVER" not in os.environ:
    collect_ignore_glob = ["*.py"]
