"""An isolated function that a golden file refers to by this module's name."""

import gpud


@gpud.isolated
def double(number):
    return 2 * number
