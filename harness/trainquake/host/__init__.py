"""Everything that runs on a host. This folder is sent to each one, and nothing else is.

It needs only Python 3.10 and its standard library, and imports nothing from the rest of trainquake.
Code that runs inside a trainer may also use torch, and what the trainer has imported.
"""

__version__ = "0.1.0"
