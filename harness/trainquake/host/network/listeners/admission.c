/* Lets the job's servers admit only the run's own user, on the run's own hosts.
 *
 * On a machine that others use too, an address says nothing of the user. So its agent holds some ports, which the
 * kernel lets only the same user bind, and the job connects to the run's hosts from those. That proof needs no
 * exchange, changes no byte of the stream, and holds for a client that has closed before it is accepted.
 *
 * ../ports.py keeps the folder that the variable names. Its files are lists of ports:
 *   own            those that this host's agent holds. It is missing if the host has a network of its own
 *   hosts/ADDRESS  those that prove a client at that address, or none if every client there is the run's
 * A file in clients/ vouches for a socket of this host's job that has none of those ports, such as one that it has bound.
 * A file in refused/ tells the agent that a client at that address was turned away.
 */
#include "listeners.h"
#include <time.h>

#define MOST_OWN 256

INTERPOSES(connect) INTERPOSES(accept) INTERPOSES(accept4)

const char *const variables[MOST_VARIABLES] = {"TRAINQUAKE_ADMITTED"};

#define PATH_SIZE 320

static char *path_of(char *path, const char *name, const void *key, size_t size) {
  char *end = stpcpy(stpcpy(path, setting(0)), name);
  for (const unsigned char *byte = key; size; byte++, size--)
    *end++ = "0123456789abcdef"[*byte >> 4], *end++ = "0123456789abcdef"[*byte & 15];
  *end = 0;
  return path;
}

static int open_file(const char *name, const void *key, size_t size, int flags) {
  char path[PATH_SIZE];
  return syscall(SYS_openat, AT_FDCWD, path_of(path, name, key, size), flags | O_CLOEXEC, 0600);
}

/* An address is named by its 16 bytes in hex, and all those of loopback as ::1 is. */
static int open_for(const char *folder, const struct endpoint *endpoint, int flags) {
  static const struct in6_addr loopback = IN6ADDR_LOOPBACK_INIT;
  return open_file(folder, is_loopback(endpoint) || is_wildcard(endpoint) ? &loopback : &endpoint->address, sizeof loopback, flags);
}

/* A socket's cookie is never given to another, and outlasts its closing. */
static void vouch_for(int fd) {
  uint64_t cookie;
  if (!getsockopt(fd, SOL_SOCKET, SO_COOKIE, &cookie, &(socklen_t){sizeof cookie}))
    close_raw(open_file("/clients/", &cookie, sizeof cookie, O_WRONLY | O_CREAT));
}

static int was_vouched_for(uint64_t cookie) {
  char path[PATH_SIZE];
  return !syscall(SYS_unlinkat, AT_FDCWD, path_of(path, "/clients/", &cookie, sizeof cookie), 0);
}

static int has_port(const uint16_t *ports, long count, uint16_t port) {
  while (count > 0)
    if (ports[--count] == port) return 1;
  return 0;
}

static int is_listed(const struct endpoint *client) {
  int file = open_for("/hosts/", client, O_RDONLY), is_empty = 1, is_found = 0;
  if (file < 0) return 0;
  uint16_t ports[128];
  long size;
  while (!is_found && (size = syscall(SYS_read, file, ports, sizeof ports)) > 0)
    is_empty = 0, is_found = has_port(ports, size / sizeof *ports, client->port);
  close_raw(file);
  return is_found || (is_empty && !size);
}

static int admits(int fd, const struct endpoint *client) {
  KEEP_ERRNO;
  /* Monarch listens on abstract Unix sockets too, and no file's mode guards those. */
  struct ucred peer;
  if (!client->family) return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) && peer.uid == geteuid();
  if (is_listed(client)) return 1;
  /* On this machine the kernel knows a client's user, for as long as that has its socket open. */
  struct endpoint server = bound_to(fd);
  struct listed found = {0};
  int is_here = find_connection(client, &server, &found);
  if (is_here && (was_vouched_for(found.cookie) || (found.inode && found.user == geteuid()))) return 1;
  /* The agent itself connects and closes, to see whether a server is up. */
  int has_left = is_here ? !found.inode : is_loopback(client);
  if (!has_left) close_raw(open_for("/refused/", client, O_WRONLY | O_CREAT));
  return 0;
}

/* It drops what has arrived, and tells the client. */
static int reset(int fd, const struct endpoint *client) {
  if (client->family) return !syscall(SYS_connect, fd, &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr));
  return reopen(fd);
}

static int has_a_client(int listener) {
  return syscall(SYS_ppoll, &(struct pollfd){listener, POLLIN}, 1, &(struct timespec){0}, NULL, 0) > 0;
}

static int accept_own(int listener, struct sockaddr *address, socklen_t *size, int flags) {
  int before = errno;
  /* A caller that has polled a blocking listener does not expect to wait. */
  int must_not_wait = is_blocking(listener) && has_a_client(listener);
  for (;;) {
    struct sockaddr_storage peer;
    socklen_t length = sizeof peer;
    errno = before;
    int fd = REAL(accept4)(listener, (struct sockaddr *)&peer, &length, flags);
    if (fd < 0) return fd;
    struct endpoint client = endpoint_from(&peer, length);
    /* Such a caller gets a connection that was reset before it said anything, which any server has to bear. */
    if (admits(fd, &client) || (reset(fd, &client) && must_not_wait && !has_a_client(listener))) {
      if (address) memcpy(address, &peer, *size < length ? *size : length), *size = length;
      return errno = before, fd;
    }
    close_raw(fd);
  }
}

static int is_guarded(int listener) {
  int family = option_of(listener, SOL_SOCKET, SO_DOMAIN);
  return (family == AF_INET || family == AF_INET6 || family == AF_UNIX) && setting(0);
}

EXPORT int accept4(int fd, __SOCKADDR_ARG address, socklen_t *size, int flags) {
  return is_guarded(fd) ? accept_own(fd, address.__sockaddr__, size, flags) : REAL(accept4)(fd, address, size, flags);
}

EXPORT int accept(int fd, __SOCKADDR_ARG address, socklen_t *size) {
  return is_guarded(fd) ? accept_own(fd, address.__sockaddr__, size, 0) : REAL(accept)(fd, address, size);
}

/* The ports from which to connect to that server. There are none if it is on no host of the run. */
static long read_own_ports(const struct endpoint *server, uint16_t *ports) {
  int host = open_for("/hosts/", server, O_RDONLY), file = host < 0 ? -1 : open_file("/own", NULL, 0, O_RDONLY);
  long size = file < 0 ? 0 : syscall(SYS_read, file, ports, MOST_OWN * sizeof *ports);
  close_raw(host), close_raw(file);
  return size > 0 ? size / sizeof *ports : 0;
}

/* The address that the kernel would choose. No packet is sent. */
static struct endpoint source_for(const struct endpoint *server) {
  union socket_address address;
  socklen_t size = write_address(server, &address);
  int scratch = socket(server->family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  syscall(SYS_connect, scratch, &address, size);
  struct endpoint source = bound_to(scratch);
  close_raw(scratch);
  return source;
}

/* Binds it to one of those ports that has no connection to that server. Returns whether it did. */
static int bind_to_own(int fd, struct endpoint own, const struct endpoint *server, const uint16_t *ports, long count) {
  struct endpoint source = is_wildcard(&own) ? source_for(server) : own;
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &(int){1}, sizeof(int));
  /* The second time round, one whose last connection has only just ended will do. */
  for (long tried = 0; tried < 2 * count; tried++) {
    struct listed found = {0};
    own.port = source.port = ports[(time.tv_nsec / 64 + tried) % count];
    int is_taken = find_connection(&source, server, &found) && (tried < count || found.state != TCP_TIME_WAIT);
    if (!is_taken && own.port != server->port && !bind_raw(fd, &own)) return 1;
  }
  return 0;
}

static int is_unconnected(int fd) {
  unsigned char state = 0;
  getsockopt(fd, SOL_TCP, TCP_INFO, &state, &(socklen_t){1});
  return state == TCP_CLOSE;
}

EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
  int before = errno;
  uint16_t ports[MOST_OWN];
  struct endpoint server = endpoint_from(address.__sockaddr__, size);
  long count = server.family && is_tcp(fd) && setting(0) && is_unconnected(fd) ? read_own_ports(&server, ports) : 0;
  struct endpoint own = count ? bound_to(fd) : server;
  if (count && own.port && !has_port(ports, count, own.port)) {
    /* It has bound a port itself, which it may keep for a server on this machine. */
    if (!is_own_address(&server) && reopen(fd)) own.port = 0;
    else vouch_for(fd), count = 0;
  }
  for (int tries = 0;; tries++) {
    if (count && !own.port && !bind_to_own(fd, own, &server, ports, count)) vouch_for(fd), count = 0;
    errno = before;
    int result = REAL(connect)(fd, address, size);
    /* Another process may have taken the same port for the same server meanwhile. */
    if (!result || errno != EADDRNOTAVAIL || !count || tries == 16 || !reopen(fd)) return result;
    own.port = 0;
  }
}
