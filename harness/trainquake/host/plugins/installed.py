"""The users' files that the controller has sent to this host, and the faults in them."""

from __future__ import annotations

import os

from trainquake.host.plugins import registry
from trainquake.host.plugins.registry import FaultKind
from trainquake.host.protocol.messages import InstallPlugin


def install(agent_folder: str, plugin: InstallPlugin) -> None:
    """Write the file, and for each of its kinds a link to it, as `plugins/WHERE/KIND`."""
    os.makedirs(folder := os.path.join(agent_folder, "plugins", "files", min(plugin.kinds)))
    with open(path := os.path.join(folder, plugin.name), "wb") as file:
        file.write(bytes.fromhex(plugin.source))
    for kind, where in plugin.kinds.items():
        os.makedirs(links := os.path.join(agent_folder, "plugins", where), exist_ok=True)
        os.symlink(path, os.path.join(links, kind))


def available(agent_folder: str, where: str) -> dict[str, FaultKind]:
    """The built-in kinds, and the plug-ins' that are applied there. This imports their files."""
    links = os.path.join(agent_folder, "plugins", where)
    kinds = os.listdir(links) if os.path.isdir(links) else []
    own = {kind: registry.load(os.path.join(links, kind))[0].faults[kind] for kind in kinds}
    return registry.IMPORTED.faults | own
