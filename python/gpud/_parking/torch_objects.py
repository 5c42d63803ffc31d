"""Is what an old worker imports when its own code for parking meets torch for the first time."""

from gpud._parking.handover import take_over

take_over()
