/* Asks the kernel about this machine's addresses and sockets, over netlink. Any user may. */
#include "listeners.h"
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>

#define ANSWER_SIZE 32768

/* Returns whether the kernel gave its whole answer. */
static int ask(int protocol, struct nlmsghdr *request, void (*visit)(struct nlmsghdr *, void *), void *context) {
  KEEP_ERRNO;
  int link = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, protocol), last = 0;
  char *answer = link < 0 ? NULL : map(ANSWER_SIZE);
  int goes_on = answer && syscall(SYS_sendto, link, request, request->nlmsg_len, 0, NULL, 0) > 0;
  while (goes_on) {
    /* Each part is ready before it is asked for. */
    int size = syscall(SYS_recvfrom, link, answer, ANSWER_SIZE, MSG_DONTWAIT, NULL, NULL);
    goes_on = size > 0;
    for (struct nlmsghdr *part = (void *)answer; goes_on && NLMSG_OK(part, (unsigned)size); part = NLMSG_NEXT(part, size)) {
      int is_data = part->nlmsg_type >= NLMSG_MIN_TYPE;
      if (is_data) visit(part, context);
      goes_on = is_data && part->nlmsg_flags & NLM_F_MULTI;
      /* The other kinds begin with an error number. */
      last = !goes_on && (is_data || !*(int *)NLMSG_DATA(part));
    }
  }
  if (answer) munmap(answer, ANSWER_SIZE);
  if (link >= 0) close_raw(link);
  return last;
}

static struct endpoint from_raw(int family, const void *address, uint16_t port) {
  struct endpoint endpoint = {family, .port = port};
  if (family == AF_INET) endpoint.address.s6_addr16[5] = 0xffff;
  memcpy(endpoint.address.s6_addr + (family == AF_INET ? 12 : 0), address, family == AF_INET ? 4 : 16);
  return endpoint;
}

struct address_search { const struct endpoint *wanted; int is_found; };

static void compare_address(struct nlmsghdr *part, void *context) {
  struct address_search *search = context;
  struct ifaddrmsg *interface = NLMSG_DATA(part);
  if (interface->ifa_family != AF_INET && interface->ifa_family != AF_INET6) return;
  /* On a point-to-point link, IFA_ADDRESS is the other end's. */
  void *own = NULL;
  int size = IFA_PAYLOAD(part);
  for (struct rtattr *field = IFA_RTA(interface); RTA_OK(field, size); field = RTA_NEXT(field, size))
    if (field->rta_type == IFA_LOCAL || (field->rta_type == IFA_ADDRESS && !own)) own = RTA_DATA(field);
  if (!own) return;
  struct endpoint found = from_raw(interface->ifa_family, own, 0);
  search->is_found |= has_address(&found, search->wanted);
}

int is_own_address(const struct endpoint *endpoint) {
  if (is_loopback(endpoint) || is_wildcard(endpoint)) return 1;
  struct { struct nlmsghdr header; struct ifaddrmsg body; } request = {{sizeof request, RTM_GETADDR, NLM_F_REQUEST | NLM_F_DUMP}};
  struct address_search search = {endpoint};
  ask(NETLINK_ROUTE, &request.header, compare_address, &search);
  return search.is_found;
}

struct socket_request { struct nlmsghdr header; struct inet_diag_req_v2 body; };
struct visitor { void (*visit)(const struct listed *, void *); void *context; };

static void read_socket(struct nlmsghdr *part, void *context) {
  struct inet_diag_msg *found = NLMSG_DATA(part);
  struct visitor *visitor = context;
  struct listed listed = {from_raw(found->idiag_family, found->id.idiag_src, found->id.idiag_sport), found->idiag_state,
                          found->idiag_uid, found->idiag_inode, (uint64_t)found->id.idiag_cookie[1] << 32 | found->id.idiag_cookie[0]};
  visitor->visit(&listed, visitor->context);
}

/* Shows it the sockets that wait at that port, and perhaps others. Returns whether the kernel would say. */
int list_servers(int protocol, int family, uint16_t port, void (*visit)(const struct listed *, void *), void *context) {
  struct socket_request request = {
      {sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP},
      {family, protocol, .idiag_states = 1 << (protocol == IPPROTO_TCP ? TCP_LISTEN : TCP_CLOSE), .id.idiag_sport = port}};
  return ask(NETLINK_SOCK_DIAG, &request.header, read_socket, &(struct visitor){visit, context});
}

static void keep(const struct listed *listed, void *into) { *(struct listed *)into = *listed; }

/* Whether this machine has a TCP socket with those two ends. */
int find_connection(const struct endpoint *local, const struct endpoint *remote, struct listed *found) {
  int family = is_ipv4(local) ? AF_INET : AF_INET6, start = family == AF_INET ? 12 : 0;
  struct socket_request request = {
      {sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST},
      {family, IPPROTO_TCP, .idiag_states = ~0u,
       .id = {local->port, remote->port, .idiag_if = local->scope, .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  memcpy(request.body.id.idiag_src, local->address.s6_addr + start, 16 - start);
  memcpy(request.body.id.idiag_dst, remote->address.s6_addr + start, 16 - start);
  /* If there is none, the kernel answers with a listener at that port. */
  return ask(NETLINK_SOCK_DIAG, &request.header, read_socket, &(struct visitor){keep, found}) && found->state != TCP_LISTEN;
}
