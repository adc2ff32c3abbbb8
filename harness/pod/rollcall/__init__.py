"""The hosts of a pod meet at host 0 before any of them opens a chip, and stay in touch.

Host 0 runs the `convener` until there is a verdict, and then the `relay`. Every host, host 0
included, is a `member`. All of it runs on one background thread, behind `PodLinks`.
"""

from harness.pod.rollcall.errors import HostLost, RollCallError
from harness.pod.rollcall.links import PodLinks, roll_call
from harness.pod.rollcall.names import host_label

__all__ = ["HostLost", "PodLinks", "RollCallError", "host_label", "roll_call"]
