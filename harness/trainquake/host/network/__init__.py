"""The job's sockets, with no privileges: an interposer for network faults, and the guard of its ports."""

#: The interposer's file, and the variables that turn on its two halves. Each has the agent's socket.
LIBRARY = "network.so"
SOCKETS, VERBS = "TRAINQUAKE_SOCKETS", "TRAINQUAKE_VERBS"
#: The libraries of `listeners/`, and the variable that names the second one's folder.
LOOPBACK, ADMISSION = "loopback.so", "admission.so"
ADMITTED = "TRAINQUAKE_ADMITTED"
