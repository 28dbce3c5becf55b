/* RDMA: tells the agent of each queue pair and its destination, and breaks one when asked.
 *
 * However a queue pair is made, it is connected by ibv_modify_qp. RCCL and NCCL find that by dlvsym,
 * which goes around a preloaded symbol, so dlvsym is interposed too. Sends and polls are left alone.
 */
#include "interposer.h"
#include <stddef.h>

#define VERSION "IBVERBS_1.1"

/* The fields that are used here, of libibverbs' structures. A test holds them to its header. */
struct device { void *operations[2]; int node_type, transport_type; char name[64]; };
struct context { struct device *device; };
struct pair { struct context *context; void *unused[5]; uint32_t handle, number; };
struct attributes {
  uint32_t state, unused[6], destination, more_unused[6];
  unsigned char gid[16], rest_of_route[8];
  uint16_t lid;
  unsigned char unused_too[3], is_global, rest[58];
};
enum { HAS_STATE = 1, HAS_ADDRESS = 1 << 7, HAS_DESTINATION = 1 << 20 };
enum { ERROR_STATE = 6, DESTROYED = -1 };

INTERPOSES(dlvsym)

struct known { struct known *next; struct pair *pair; int is_being_broken; };

static struct known *known;
static int (*real_modify)(struct pair *, struct attributes *, int), (*real_destroy)(struct pair *);

static void *real_dlvsym(void *library, const char *name) { return REAL(dlvsym)(library, name, VERSION); }

/* For a caller that is linked to libibverbs. RTLD_NEXT does not see a library that Python loaded privately. */
static void *resolve(const char *name) {
  KEEP_ERRNO;
  void *found = real_dlvsym(RTLD_NEXT, name), *library;
  if (!found && (library = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD))) found = real_dlvsym(library, name);
  return found;
}

static struct known **find(int64_t handle) {
  struct known **link = &known;
  while (*link && (intptr_t)(*link)->pair != handle) link = &(*link)->next;
  return link;
}

static struct message describe(struct pair *pair, int state) {
  struct message message = {QUEUE_PAIR, .values = {(intptr_t)pair, pair->number, state, -1}};
  memcpy(message.device, pair->context->device->name, sizeof message.device);
  return message;
}

static int modify(struct pair *pair, struct attributes *attributes, int given) {
  if (!real_modify && !(real_modify = resolve("ibv_modify_qp"))) return ENOSYS;
  int error = real_modify(pair, attributes, given);
  if (error || !(given & HAS_STATE) || !setting(VERBS)) return error;
  KEEP_ERRNO;
  see_to_link(setting(VERBS));
  struct known *fresh = calloc(1, sizeof *fresh);
  lock();
  struct known **link = find((intptr_t)pair);
  if (!*link && fresh) fresh->pair = pair, *link = fresh, fresh = NULL;
  unlock();
  free(fresh);
  struct message message = describe(pair, attributes->state);
  if (given & HAS_ADDRESS && given & HAS_DESTINATION) {
    message.values[3] = attributes->destination, message.values[4] = attributes->lid;
    if (attributes->is_global) memcpy(message.address, attributes->gid, sizeof attributes->gid);
  }
  tell_agent(VERBS, &message, -1);
  return 0;
}

/* Takes it off the list, once the interposer's thread has done with it. */
static struct known *withdraw(struct pair *pair) {
  for (;; syscall(SYS_sched_yield)) {
    lock();
    struct known **link = find((intptr_t)pair), *found = *link;
    int is_busy = found && found->is_being_broken;
    if (found && !is_busy) *link = found->next;
    unlock();
    if (!is_busy) return found;
  }
}

static int destroy(struct pair *pair) {
  if (!real_destroy && !(real_destroy = resolve("ibv_destroy_qp"))) return ENOSYS;
  struct known *found = thread_is_ours() ? withdraw(pair) : NULL;
  if (found) {
    struct message message = describe(pair, DESTROYED);
    tell_agent(VERBS, &message, -1);
    free(found);
  }
  return real_destroy(pair);
}

/* Returns an errno. */
int break_queue_pair(int64_t handle) {
  struct attributes attributes = {ERROR_STATE};
  lock();
  struct known *found = *find(handle);
  if (found) found->is_being_broken = 1;
  unlock();
  if (!found) return ENOENT;
  int error = real_modify(found->pair, &attributes, HAS_STATE);
  lock();
  found->is_being_broken = 0;
  unlock();
  return error;
}

void forget_queue_pairs(void) { known = NULL; }

#ifndef VENDOR_HEADER
EXPORT int ibv_modify_qp(struct pair *pair, struct attributes *attributes, int given) { return modify(pair, attributes, given); }

EXPORT int ibv_destroy_qp(struct pair *pair) { return destroy(pair); }
#else
#include VENDOR_HEADER
#define SAME(ours, own, theirs, their) _Static_assert(offsetof(struct ours, own) == offsetof(struct theirs, their), #own)
SAME(device, name, ibv_device, name);
SAME(context, device, ibv_context, device);
SAME(pair, context, ibv_qp, context);
SAME(pair, number, ibv_qp, qp_num);
SAME(attributes, state, ibv_qp_attr, qp_state);
SAME(attributes, destination, ibv_qp_attr, dest_qp_num);
SAME(attributes, gid, ibv_qp_attr, ah_attr.grh.dgid);
SAME(attributes, lid, ibv_qp_attr, ah_attr.dlid);
SAME(attributes, is_global, ibv_qp_attr, ah_attr.is_global);
_Static_assert(sizeof(struct attributes) == sizeof(struct ibv_qp_attr) && +ERROR_STATE == +IBV_QPS_ERR, "attributes");
_Static_assert(+HAS_STATE == +IBV_QP_STATE && +HAS_ADDRESS == +IBV_QP_AV && +HAS_DESTINATION == +IBV_QP_DEST_QPN, "mask");
#endif

EXPORT void *dlvsym(void *library, const char *name, const char *version) {
  int modifies = !strcmp(name, "ibv_modify_qp"), destroys = !strcmp(name, "ibv_destroy_qp");
  /* A tail call: glibc looks at who the caller is, for RTLD_NEXT. */
  if (!(modifies || destroys) || library == RTLD_NEXT || library == RTLD_DEFAULT || strcmp(version, VERSION))
    return REAL(dlvsym)(library, name, version);
  void *found = real_dlvsym(library, name);
  if (found && modifies) return real_modify = found, modify;
  if (found) return real_destroy = found, destroy;
  return NULL;
}
