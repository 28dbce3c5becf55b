/* Shows each new TCP socket to the agent, before it carries any of the job's data. */
#include "interposer.h"

INTERPOSES(listen) INTERPOSES(connect) INTERPOSES(accept) INTERPOSES(accept4)

static int show(int kind, int fd, const void *address, socklen_t size) {
  if (fd < 0 || !is_tcp(fd)) return fd;
  struct message message = {kind};
  if (address) memcpy(message.address, address, size < sizeof message.address ? size : sizeof message.address);
  tell_agent(SOCKETS, &message, fd);
  return fd;
}

EXPORT int listen(int fd, int backlog) { return REAL(listen)(show(LISTENING, fd, NULL, 0), backlog); }

EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
  return REAL(connect)(show(CONNECTING, fd, address.__sockaddr__, size), address, size);
}

EXPORT int accept(int fd, __SOCKADDR_ARG address, socklen_t *size) {
  return show(ACCEPTED, REAL(accept)(fd, address, size), NULL, 0);
}

EXPORT int accept4(int fd, __SOCKADDR_ARG address, socklen_t *size, int flags) {
  return show(ACCEPTED, REAL(accept4)(fd, address, size, flags), NULL, 0);
}
