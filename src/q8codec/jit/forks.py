"""A lock that makes `fork` wait.

A child forked in the middle of a compilation or of a late import would inherit LLVM's locks or the
module's, held by a thread that it does not have, and would hang at its own first use.
"""

import os
import threading

no_fork = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
    )
