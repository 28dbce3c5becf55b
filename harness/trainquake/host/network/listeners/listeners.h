/* What loopback.c and admission.c share. Each is a library of its own, which ../ports.py preloads. */
#include "../preload.h"
#include <netinet/in.h>
#include <netinet/tcp.h>

/* A socket address of either family. IPv4 is kept as IPv6 writes it, ::ffff:a.b.c.d. */
struct endpoint {
  int family; /* zero if it is no IP address */
  struct in6_addr address;
  uint16_t port; /* in network order */
  uint32_t scope;
};

union socket_address { struct sockaddr any; struct sockaddr_in v4; struct sockaddr_in6 v6; };

/* A socket, as the kernel lists it. */
struct listed { struct endpoint local; int state; uint32_t user, inode; uint64_t cookie; };

/* endpoints.c */
struct endpoint endpoint_from(const void *address, socklen_t size);
struct endpoint bound_to(int fd);
socklen_t write_address(const struct endpoint *endpoint, union socket_address *into);
int bind_raw(int fd, const struct endpoint *endpoint);
int is_ipv4(const struct endpoint *endpoint);
int is_wildcard(const struct endpoint *endpoint);
int is_loopback(const struct endpoint *endpoint);
int has_address(const struct endpoint *endpoint, const struct endpoint *other);
int reopen(int fd);

/* kernel.c */
int is_own_address(const struct endpoint *endpoint);
int find_connection(const struct endpoint *local, const struct endpoint *remote, struct listed *found);
int list_servers(int protocol, int family, uint16_t port, void (*visit)(const struct listed *, void *), void *context);
