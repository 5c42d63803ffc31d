"""Is what an old worker imports when it is first asked to park."""

import sys

from gpud._parking.handover import park as park
from gpud._wire import job

# It imports this next.
sys.modules.setdefault("gpud._training.job", job)
