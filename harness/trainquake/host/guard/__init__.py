"""Keeps a job from overwriting, truncating, replacing or deleting a file that the run did not create.

The kernel holds each system call that could, and `rules.py` decides on it. Such a change goes to a private
copy, which a preloaded library then shows to the job. Where the kernel cannot hold calls, that library does.
"""

#: The agent's socket. One that begins with @ is abstract.
VARIABLE = "TRAINQUAKE_GUARD"
LIBRARY = "guard.so"
#: The code of a run that was ended to spare a file.
OLDER_FILE = "older-file"
