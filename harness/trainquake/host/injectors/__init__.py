"""The built-in faults, a module to each family. Each is declared as a user's plug-in would be."""

# Importing a family registers its kinds, in the order in which they are listed and searched.
from trainquake.host.injectors import process, interpreter, collective, rccl  # noqa: F401, I001
from trainquake.host.injectors import network, connections, rdma, hardware, storage, command  # noqa: F401
