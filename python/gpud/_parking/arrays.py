"""Is what an old worker imports when its own code for parking meets its first array."""

from gpud._parking.handover import take_over

take_over()
