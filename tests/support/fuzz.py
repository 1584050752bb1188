"""`WHOLETURN_FUZZ=N` makes each property test try N times as many cases."""

import os

SCALE = int(os.environ.get("WHOLETURN_FUZZ", 1))
