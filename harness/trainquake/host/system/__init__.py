"""Linux plumbing: processes, namespaces, netlink and scratch folders. Backends use it too."""

import os

#: The folder that has `trainquake/` in it. On a host, that is the agent's own temporary folder.
PACKAGE_ROOT = os.path.normpath(os.path.join(__file__, "..", "..", "..", ".."))
