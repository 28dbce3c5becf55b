/* Preloaded in front of RCCL or NCCL, to make their calls fail, hang or wait. rccl.py arms it.
 *
 * A host's processes share one table of faults, so that a rank's fault reaches its children. The table has no
 * lock, since any of them may be killed. While nothing is armed, each exported call is one test and a jump.
 * It links to no library, so that one build loads on any host, whatever its glibc. It does its own work by raw system
 * calls, which no other library sees and at which no thread is cancelled.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifdef VENDOR_HEADER /* The tests define these, so that the compiler checks every signature below. */
#include VENDOR_HEADER
typedef VENDOR_STREAM stream_t;
#else
typedef struct ncclComm *ncclComm_t;
typedef void *stream_t;
typedef int ncclDataType_t, ncclRedOp_t;
typedef enum { ncclSuccess, ncclUnhandledCudaError, ncclSystemError } ncclResult_t;
#endif
_Static_assert(ncclSystemError == 2 && sizeof(ncclDataType_t) == sizeof(int), "the ABI has changed");

#define EXPORT __attribute__((visibility("default")))
#define SLOTS 64
#define PID(identity) ((int)((identity) & 0x3fffff))

/* rccl.py has the modes, and the calls up to RECV, in the same order. */
enum { FREE, FAIL, FAIL_ASYNC, HANG, DELAY };
enum { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, SEND, RECV, GET_ERROR, ABORT, DESTROY, CALLS };

/* Processes are named by `identify`. */
struct fault {
  _Atomic uint64_t owner; /* the rank that has the slot, or 0 */
  _Atomic int mode, uses; /* `uses` tells a waiting call that its fault is gone, even if the slot is in use again */
  unsigned calls;         /* a bit for each that it applies to */
  long delay_us;
  _Atomic uint64_t caught; /* the process in which a once-only fault has met its call, on `comm` */
  _Atomic(ncclComm_t) comm;
  _Atomic int aborted;
  _Atomic long hits;
};

static struct table {
  _Atomic uint64_t armed; /* a bit for each slot */
  struct fault faults[SLOTS];
} own, not_attached = {1}, *_Atomic table = &not_attached;

static void *_Atomic real[CALLS];
static const char *const names[CALLS];

/* Returns its pid with its start time, which no later process has, or 0 once it is dead. */
static uint64_t identify(int pid, int *parent) {
  /* Not snprintf, which takes kilobytes of stack. */
  char text[512] = {0}, digits[12] = {0}, *first = digits + sizeof digits - 1, path[32];
  for (int rest = pid; rest > 0; rest /= 10) *--first = '0' + rest % 10;
  strcpy(stpcpy(stpcpy(path, "/proc/"), first), "/stat");
  int file = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
  long size = file < 0 ? 0 : syscall(SYS_read, file, text, sizeof text - 1);
  if (file >= 0) syscall(SYS_close, file);
  const char *at = size > 0 ? strrchr(text, ')') : NULL;
  if (!at || at[2] == 'Z') return 0;
  uint64_t fields[21] = {0};
  for (int field = 0; *at && field < 21; at++)
    if (*at == ' ') field++;
    else fields[field] = 10 * fields[field] + *at - '0';
  if (parent) *parent = fields[2];
  return fields[20] << 22 | pid;
}

static int is_alive(uint64_t process) { return identify(PID(process), NULL) == process; }

static int descends_from(uint64_t ancestor) {
  for (int pid = getpid(); pid > 0;) {
    uint64_t process = identify(pid, &pid);
    if (!process || process == ancestor) return process != 0;
  }
  return 0;
}

static struct table *attach(void) {
  if (table != &not_attached) return table;
  /* It is the path of a Unix socket, and so short. */
  char path[128];
  const char *agent = getenv("TRAINQUAKE_AGENT");
  if (!agent || strlen(agent) + sizeof ".rccl" > sizeof path) return table = &own;
  strcpy(stpcpy(path, agent), ".rccl");
  int file = syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  void *shared = MAP_FAILED;
  if (file >= 0 && !syscall(SYS_ftruncate, file, sizeof own))
    shared = mmap(NULL, sizeof own, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (file >= 0) syscall(SYS_close, file);
  return table = shared == MAP_FAILED ? &own : shared;
}

static void *resolve(int call) {
  static const char *const libraries[] = {"librccl.so.1", "librccl.so", "libnccl.so.2", "libnccl.so", NULL};
  void *found = real[call];
  if (found) return found;
  /* RTLD_NEXT does not see a library that Python loaded privately. */
  found = dlsym(RTLD_NEXT, names[call]);
  for (const char *const *name = libraries; !found && *name; name++) {
    void *library = dlopen(*name, RTLD_LAZY | RTLD_NOLOAD);
    if (library) found = dlsym(library, names[call]);
  }
  return real[call] = found;
}

/* Sleeps until the time is up, or the fault is disarmed, or its communicator is aborted, which it returns. */
static int sleep_in(struct fault *fault, int uses, long microseconds) {
  while (microseconds && fault->uses == uses && !fault->aborted) {
    long nap = microseconds > 0 && microseconds < 2000 ? microseconds : 2000;
    if (microseconds > 0) microseconds -= nap;
    /* A signal does not shorten it. */
    struct timespec left = {0, 1000 * nap};
    while (syscall(SYS_nanosleep, &left, &left) && errno == EINTR) {}
  }
  return fault->aborted;
}

static ncclResult_t inject(int call, ncclComm_t comm, ncclResult_t *async_error) {
  struct fault *faults = attach()->faults;
  for (struct fault *fault = faults; fault < faults + SLOTS; fault++) {
    int uses = fault->uses, mode = fault->mode;
    if (!mode || !descends_from(fault->owner)) continue;
    uint64_t nobody = 0, self = identify(getpid(), NULL);
    int ours = fault->caught == self && fault->comm == comm && !fault->aborted;
    if (call == ABORT || call == DESTROY) {
      fault->aborted |= ours;
    } else if (call == GET_ERROR) {
      if (!(ours && mode == FAIL_ASYNC && async_error)) continue;
      fault->hits++;
      return *async_error = ncclSystemError;
    } else if (!(fault->calls >> call & 1)) {
      continue;
    } else if (mode == DELAY) {
      fault->hits++;
      sleep_in(fault, uses, fault->delay_us);
    } else if (atomic_compare_exchange_strong(&fault->caught, &nobody, self)) {
      fault->comm = comm;
      fault->hits += mode != FAIL_ASYNC;
      if (mode == FAIL || (mode == HANG && sleep_in(fault, uses, -1))) return ncclSystemError;
    }
  }
  return ncclSuccess;
}

#define INTERPOSE(call, name, async_error, parameters, arguments)                         \
  __attribute__((noinline)) static ncclResult_t hook_##name parameters {                  \
    int before = errno;                                                                   \
    ncclResult_t(*next) parameters = resolve(call);                                       \
    ncclResult_t injected = inject(call, comm, async_error);                              \
    errno = before;                                                                       \
    if (injected != ncclSuccess) return call == GET_ERROR ? ncclSuccess : injected;       \
    return next ? next arguments : ncclSystemError;                                       \
  }                                                                                       \
  EXPORT ncclResult_t name parameters {                                                   \
    ncclResult_t(*next) parameters = real[call];                                          \
    return (next && !table->armed ? next : hook_##name)arguments;                         \
  }

INTERPOSE(ALL_REDUCE, ncclAllReduce, NULL,
          (const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, stream_t stream),
          (in, out, count, type, op, comm, stream))
INTERPOSE(REDUCE_SCATTER, ncclReduceScatter, NULL,
          (const void *in, void *out, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, stream_t stream),
          (in, out, count, type, op, comm, stream))
INTERPOSE(ALL_GATHER, ncclAllGather, NULL,
          (const void *in, void *out, size_t count, ncclDataType_t type, ncclComm_t comm, stream_t stream),
          (in, out, count, type, comm, stream))
INTERPOSE(BROADCAST, ncclBroadcast, NULL,
          (const void *in, void *out, size_t count, ncclDataType_t type, int root, ncclComm_t comm, stream_t stream),
          (in, out, count, type, root, comm, stream))
INTERPOSE(SEND, ncclSend, NULL,
          (const void *in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, stream_t stream),
          (in, count, type, peer, comm, stream))
INTERPOSE(RECV, ncclRecv, NULL,
          (void *out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, stream_t stream),
          (out, count, type, peer, comm, stream))
INTERPOSE(GET_ERROR, ncclCommGetAsyncError, error, (ncclComm_t comm, ncclResult_t *error), (comm, error))
INTERPOSE(ABORT, ncclCommAbort, NULL, (ncclComm_t comm), (comm))
INTERPOSE(DESTROY, ncclCommDestroy, NULL, (ncclComm_t comm), (comm))

/* The older name that PyTorch uses. The library's own would come back through ncclBroadcast, and count twice. */
EXPORT ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, stream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

static const char *const names[CALLS] = {"ncclAllReduce", "ncclReduceScatter", "ncclAllGather", "ncclBroadcast", "ncclSend",
                                         "ncclRecv", "ncclCommGetAsyncError", "ncclCommAbort", "ncclCommDestroy"};

EXPORT void trainquake_disarm(int slot) {
  struct fault *fault = table->faults + slot;
  table->armed &= ~(1ULL << slot);
  fault->mode = FREE;
  fault->uses++;
  fault->owner = 0;
}

/* Returns the fault's slot, or -1 if all are taken. It takes over those of ranks that have died. */
EXPORT int trainquake_arm(int mode, unsigned calls, long delay_us) {
  uint64_t self = identify(getpid(), NULL);
  for (int slot = 0; slot < SLOTS; slot++) {
    struct fault *fault = attach()->faults + slot;
    uint64_t owner = fault->owner;
    if ((owner && is_alive(owner)) || !atomic_compare_exchange_strong(&fault->owner, &owner, self)) continue;
    fault->mode = FREE;
    fault->uses++;
    fault->calls = calls, fault->delay_us = delay_us;
    fault->caught = fault->aborted = fault->hits = 0;
    fault->mode = mode;
    table->armed |= 1ULL << slot;
    return slot;
  }
  return -1;
}

EXPORT long trainquake_hits(int slot) { return table->faults[slot].hits; }

/* A communicator in a child process is aborted by killing that. */
EXPORT int trainquake_aborted(int slot) {
  struct fault *fault = table->faults + slot;
  return fault->aborted || (fault->caught && !is_alive(fault->caught));
}
