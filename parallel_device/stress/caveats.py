"""What an exhaustive search says of itself: what its proof assumes, or why it has none."""

from parallel_device.stress.delivery.knowledge import MAX_MISSES
from parallel_device.stress.exhaustive import MAX_DEPARTURES

# Assumptions, each of which follows "That is a proof only".
ALWAYS = (
    "for these inputs and device counts",
    "for devices that share no Python state",
    "for a program that takes nothing from a clock, an unseeded generator or an earlier run",
    "for the device that the program is given, and no other that it opens",
)
FAULTS = "for runs without a fault. Those with one were made in rank order, with sends {sends}"
SENDS = "if every send is {sends}"
LENDING = "if no device reads the out of a started collective before its wait"
POLLING = f"if a loop that has polled in vain {MAX_MISSES} times in a row does nothing but wait"
SLEEPING = "if a polling loop that has slept for a hundredth of the timeout does nothing but wait"

# Gaps, each of which follows "the search is not complete:".
NO_REPEAT = "the program does not repeat itself"
NO_WAIT = (
    "a long loop was taken to be a wait, but it ended by itself. For a proof, let it poll fewer "
    f"than {MAX_MISSES} times in a row, and sleep for less than a hundredth of any timeout"
)
LONG_HOLD = (
    "a device made thousands of calls while another's receive, poll or failure was held back for "
    "a later sender. For a proof, let it make fewer"
)
ENDLESS = (
    f"it stopped at its limit of {MAX_DEPARTURES} late messages and missed polls in one run. Some "
    "loop goes on communicating until a message comes. For a proof, bound that loop"
)
