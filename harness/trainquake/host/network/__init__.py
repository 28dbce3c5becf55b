"""Network faults with no privileges: an interposer lets the agent reach the job's sockets and queue pairs."""

#: The interposer's file, and the variables that turn on its two halves. Each has the agent's socket.
LIBRARY = "network.so"
SOCKETS, VERBS = "TRAINQUAKE_SOCKETS", "TRAINQUAKE_VERBS"
