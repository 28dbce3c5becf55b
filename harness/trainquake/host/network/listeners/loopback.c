/* Keeps the servers of a local run on loopback.
 *
 * A socket that is bound to every interface, or to one of this machine's addresses, is bound to loopback instead.
 * A client that looks for it at one of those addresses, as by the host's name, is sent there too.
 * A socket that turns out to be a client of another machine gets back the binding that it asked for.
 */
#include "listeners.h"

INTERPOSES(bind) INTERPOSES(listen) INTERPOSES(connect) INTERPOSES(sendto) INTERPOSES(sendmsg)

const char *const variables[MOST_VARIABLES] = {NULL};

/* The latest bindings that were moved. A client connects soon after it binds. */
static struct { _Atomic int64_t inode; struct endpoint asked; } moved[256];
static _Atomic unsigned moves;

static struct endpoint on_loopback(const struct endpoint *endpoint, int as_ipv4) {
  struct endpoint own = {endpoint->family, .port = endpoint->port};
  own.address.s6_addr[15] = 1;
  if (as_ipv4) own.address.s6_addr16[5] = 0xffff, own.address.s6_addr[12] = 127;
  return own;
}

static int could_serve(int fd, const struct endpoint *asked) {
  int type = option_of(fd, SOL_SOCKET, SO_TYPE);
  /* A datagram socket that takes any port is a client. */
  return type == SOCK_STREAM || type == SOCK_SEQPACKET || (type == SOCK_DGRAM && asked->port);
}

EXPORT int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
  struct endpoint asked = endpoint_from(address.__sockaddr__, size);
  if (!asked.family || is_loopback(&asked) || !could_serve(fd, &asked) || !is_own_address(&asked))
    return REAL(bind)(fd, address, size);
  /* One socket cannot have both 127.0.0.1 and ::1. It gets the first, to which a client of either family can be sent. */
  int has_both = is_wildcard(&asked) && !option_of(fd, SOL_IPV6, IPV6_V6ONLY), before = errno;
  struct endpoint own = on_loopback(&asked, is_ipv4(&asked) || has_both);
  int failed = bind_raw(fd, &own);
  if (failed && errno == EADDRNOTAVAIL) {
    /* A machine whose IPv6 is switched off has no ::1, and still lets a server bind to "::". */
    setsockopt(fd, SOL_IP, IP_FREEBIND, &(int){1}, sizeof(int));
    failed = bind_raw(fd, &own);
  }
  if (failed) return -1;
  unsigned slot = moves++ % COUNT(moved);
  moved[slot].inode = 0;
  moved[slot].asked = asked;
  moved[slot].inode = socket_inode(fd);
  return errno = before, 0;
}

EXPORT int listen(int fd, int backlog) {
  struct endpoint own = bound_to(fd);
  if (!own.family || is_loopback(&own) || option_of(fd, SOL_SOCKET, SO_TYPE) == SOCK_DGRAM) return REAL(listen)(fd, backlog);
  /* It was bound where this library did not see it. */
  if (own.port) return errno = EADDRNOTAVAIL, -1;
  /* The kernel would bind it to every interface. */
  union socket_address address;
  socklen_t size = write_address(&own, &address);
  return bind(fd, &address.any, size) ?: REAL(listen)(fd, backlog);
}

struct search { const struct endpoint *wanted; int is_there, is_on_ipv4, is_on_ipv6; };

static void note_server(const struct listed *server, void *context) {
  struct search *search = context;
  const struct endpoint *at = &server->local;
  if (at->port != search->wanted->port) return;
  int wants_ipv4 = is_ipv4(search->wanted);
  struct endpoint ipv4 = on_loopback(at, 1), ipv6 = on_loopback(at, 0);
  search->is_there |= has_address(at, search->wanted) || (is_wildcard(at) && (wants_ipv4 || !is_ipv4(at)));
  search->is_on_ipv4 |= has_address(at, &ipv4) && (wants_ipv4 || at->family == AF_INET6);
  search->is_on_ipv6 |= has_address(at, &ipv6) && !wants_ipv4;
}

/* Where the server is that the job looks for at `wanted`. One that is not the run's may well be right there. */
static struct endpoint locate(int fd, const struct endpoint *wanted) {
  struct endpoint ipv4 = on_loopback(wanted, 1);
  if (has_address(wanted, &ipv4) || !is_own_address(wanted)) return *wanted;
  int protocol = option_of(fd, SOL_SOCKET, SO_TYPE) == SOCK_DGRAM ? IPPROTO_UDP : IPPROTO_TCP;
  struct search search = {wanted};
  if (!list_servers(protocol, AF_INET, wanted->port, note_server, &search)) return is_ipv4(wanted) ? ipv4 : *wanted;
  list_servers(protocol, AF_INET6, wanted->port, note_server, &search);
  if (search.is_there) return *wanted;
  if (search.is_on_ipv6) return on_loopback(wanted, 0);
  return search.is_on_ipv4 && !option_of(fd, SOL_IPV6, IPV6_V6ONLY) ? ipv4 : *wanted;
}

static void move_back(int fd, const struct endpoint *destination) {
  struct endpoint own = bound_to(fd);
  int can_reach = (is_loopback(destination) || is_wildcard(destination)) && is_ipv4(destination) == is_ipv4(&own);
  if (!own.family || !is_loopback(&own) || can_reach || option_of(fd, SOL_SOCKET, SO_ACCEPTCONN)) return;
  int64_t inode = socket_inode(fd);
  for (size_t slot = 0; slot < COUNT(moved); slot++) {
    if (moved[slot].inode != inode) continue;
    struct endpoint asked = moved[slot].asked, same_port = asked;
    same_port.port = own.port;
    if (reopen(fd) && bind_raw(fd, &same_port)) bind_raw(fd, &asked);
    return;
  }
}

/* The address to use in place of the job's. It may be in `room`. */
static const struct sockaddr *route(int fd, const struct sockaddr *address, socklen_t *size, union socket_address *room) {
  struct endpoint wanted = endpoint_from(address, *size);
  if (!wanted.family) return address;
  KEEP_ERRNO;
  struct endpoint found = locate(fd, &wanted);
  move_back(fd, &found);
  if (has_address(&found, &wanted)) return address;
  *size = write_address(&found, room);
  return &room->any;
}

EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
  union socket_address room;
  const struct sockaddr *routed = route(fd, address.__sockaddr__, &size, &room);
  return REAL(connect)(fd, routed, size);
}

EXPORT ssize_t sendto(int fd, const void *data, size_t length, int flags, __CONST_SOCKADDR_ARG address, socklen_t size) {
  union socket_address room;
  const struct sockaddr *routed = address.__sockaddr__ ? route(fd, address.__sockaddr__, &size, &room) : NULL;
  return REAL(sendto)(fd, data, length, flags, routed, size);
}

EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
  if (!message || !message->msg_name) return REAL(sendmsg)(fd, message, flags);
  union socket_address room;
  struct msghdr routed = *message;
  routed.msg_name = (void *)route(fd, message->msg_name, &routed.msg_namelen, &room);
  return REAL(sendmsg)(fd, &routed, flags);
}
