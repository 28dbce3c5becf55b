/* Socket addresses, and how to take back a socket's binding. */
#include "listeners.h"

void before_another_program(void) {}

struct endpoint endpoint_from(const void *address, socklen_t size) {
  union socket_address given = {0};
  struct endpoint endpoint = {0};
  if (address) memcpy(&given, address, size < sizeof given ? size : sizeof given);
  if (given.any.sa_family == AF_INET && size >= sizeof given.v4) {
    endpoint = (struct endpoint){AF_INET, .port = given.v4.sin_port};
    endpoint.address.s6_addr16[5] = 0xffff, endpoint.address.s6_addr32[3] = given.v4.sin_addr.s_addr;
  } else if (given.any.sa_family == AF_INET6 && size >= sizeof given.v6 - sizeof given.v6.sin6_scope_id) {
    endpoint = (struct endpoint){AF_INET6, given.v6.sin6_addr, given.v6.sin6_port, given.v6.sin6_scope_id};
  }
  return endpoint;
}

struct endpoint bound_to(int fd) {
  KEEP_ERRNO;
  union socket_address own;
  socklen_t size = sizeof own;
  return endpoint_from(getsockname(fd, &own.any, &size) ? NULL : &own, size);
}

socklen_t write_address(const struct endpoint *endpoint, union socket_address *into) {
  if (endpoint->family == AF_INET) {
    into->v4 = (struct sockaddr_in){AF_INET, endpoint->port, {endpoint->address.s6_addr32[3]}};
    return sizeof into->v4;
  }
  into->v6 = (struct sockaddr_in6){AF_INET6, endpoint->port, 0, endpoint->address, endpoint->scope};
  return sizeof into->v6;
}

int bind_raw(int fd, const struct endpoint *endpoint) {
  union socket_address address;
  socklen_t size = write_address(endpoint, &address);
  return syscall(SYS_bind, fd, &address, size);
}

int is_ipv4(const struct endpoint *endpoint) { return IN6_IS_ADDR_V4MAPPED(&endpoint->address); }

int is_wildcard(const struct endpoint *endpoint) {
  return is_ipv4(endpoint) ? !endpoint->address.s6_addr32[3] : IN6_IS_ADDR_UNSPECIFIED(&endpoint->address);
}

int is_loopback(const struct endpoint *endpoint) {
  return is_ipv4(endpoint) ? endpoint->address.s6_addr[12] == 127 : IN6_IS_ADDR_LOOPBACK(&endpoint->address);
}

int has_address(const struct endpoint *endpoint, const struct endpoint *other) {
  return IN6_ARE_ADDR_EQUAL(&endpoint->address, &other->address);
}

static const struct { short level, name; } options[] = {
    {SOL_SOCKET, SO_REUSEADDR},   {SOL_SOCKET, SO_REUSEPORT},    {SOL_SOCKET, SO_KEEPALIVE},  {SOL_SOCKET, SO_LINGER},
    {SOL_SOCKET, SO_RCVTIMEO},    {SOL_SOCKET, SO_SNDTIMEO},     {SOL_SOCKET, SO_RCVBUF},     {SOL_SOCKET, SO_SNDBUF},
    {SOL_SOCKET, SO_BROADCAST},   {SOL_SOCKET, SO_BINDTODEVICE}, {SOL_SOCKET, SO_PRIORITY},   {SOL_SOCKET, SO_MARK},
    {SOL_TCP, TCP_NODELAY},       {SOL_TCP, TCP_KEEPIDLE},       {SOL_TCP, TCP_KEEPINTVL},    {SOL_TCP, TCP_KEEPCNT},
    {SOL_TCP, TCP_USER_TIMEOUT},  {SOL_TCP, TCP_CONGESTION},     {SOL_TCP, TCP_SYNCNT},       {SOL_IP, IP_TOS},
    {SOL_IP, IP_TTL},             {SOL_IP, IP_FREEBIND},         {SOL_IPV6, IPV6_TCLASS},     {SOL_IPV6, IPV6_V6ONLY},
};

static void copy_option(int from, int to, int level, int name) {
  int value[4] = {0}, unset[4] = {0};
  socklen_t size = sizeof value;
  if (getsockopt(from, level, name, value, &size) || getsockopt(to, level, name, unset, &(socklen_t){sizeof unset})) return;
  if (!memcmp(value, unset, sizeof value)) return;
  /* The kernel doubles these. */
  if (level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF)) *value /= 2;
  setsockopt(to, level, name, value, size);
}

/* A socket can be bound only once, so this puts a new one with the same options in its place. Returns whether it did. */
int reopen(int fd) {
  int fresh = socket(option_of(fd, SOL_SOCKET, SO_DOMAIN), option_of(fd, SOL_SOCKET, SO_TYPE) | SOCK_CLOEXEC,
                     option_of(fd, SOL_SOCKET, SO_PROTOCOL));
  if (fresh < 0) return 0;
  for (size_t index = 0; index < COUNT(options); index++) copy_option(fd, fresh, options[index].level, options[index].name);
  syscall(SYS_fcntl, fresh, F_SETFL, syscall(SYS_fcntl, fd, F_GETFL));
  int replaced = syscall(SYS_dup3, fresh, fd, syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
  close_raw(fresh);
  return replaced >= 0;
}
