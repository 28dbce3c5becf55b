/* Preloaded in front of RCCL or NCCL, to make their calls fail, hang or wait. rccl.py arms it.
 *
 * Each exported call is one jump through `entry`, which holds the real function while nothing is armed.
 * It links to no library, so that one build loads on any host, whatever its glibc.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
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
#define SLOTS 16

/* rccl.py has the modes, and the calls up to RECV, in the same order. */
enum { FREE, FAIL, FAIL_ASYNC, HANG, DELAY };
enum { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, SEND, RECV, GET_ERROR, ABORT, DESTROY, CALLS };

struct fault {
  int mode;
  unsigned calls; /* a bit for each that it applies to */
  int sleepers; /* calls that are waiting in it, and keep its slot from being used again */
  long delay_us;
  int caught; /* a once-only fault has met its call, on `comm` */
  ncclComm_t comm;
  int aborted;
  long hits;
};

static struct fault faults[SLOTS];
static void *entry[CALLS], *real[CALLS];
static void *const hooks[CALLS];
static const char *const names[CALLS];
static char locked;

static void lock(void) {
  while (__atomic_test_and_set(&locked, __ATOMIC_ACQUIRE)) usleep(1);
}

static void unlock(void) { __atomic_clear(&locked, __ATOMIC_RELEASE); }

/* Call it with the lock held. */
static void route(void) {
  int armed = 0;
  for (int slot = 0; slot < SLOTS; slot++) armed |= faults[slot].mode;
  for (int call = 0; call < CALLS; call++)
    __atomic_store_n(&entry[call], armed || !real[call] ? hooks[call] : real[call], __ATOMIC_RELAXED);
}

static void *resolve(int call) {
  static const char *const libraries[] = {"librccl.so.1", "librccl.so", "libnccl.so.2", "libnccl.so", NULL};
  void *found = __atomic_load_n(&real[call], __ATOMIC_ACQUIRE);
  if (found) return found;
  /* RTLD_NEXT does not see a library that Python loaded privately. */
  found = dlsym(RTLD_NEXT, names[call]);
  for (const char *const *name = libraries; !found && *name; name++) {
    void *library = dlopen(*name, RTLD_LAZY | RTLD_NOLOAD);
    if (library) found = dlsym(library, names[call]);
  }
  lock();
  __atomic_store_n(&real[call], found, __ATOMIC_RELEASE);
  route();
  unlock();
  return found;
}

/* Sleeps, with the lock let go, until the time is up or the fault is disarmed or its communicator aborted. */
static int sleep_in(struct fault *fault, long microseconds) {
  fault->sleepers++;
  while (microseconds && fault->mode && !fault->aborted) {
    long nap = microseconds > 0 && microseconds < 2000 ? microseconds : 2000;
    if (microseconds > 0) microseconds -= nap;
    unlock();
    usleep(nap);
    lock();
  }
  fault->sleepers--;
  return fault->aborted;
}

static ncclResult_t inject(int call, ncclComm_t comm, ncclResult_t *async_error) {
  ncclResult_t result = ncclSuccess;
  lock();
  for (struct fault *fault = faults; fault < faults + SLOTS && result == ncclSuccess; fault++) {
    int ours = fault->mode && fault->caught && fault->comm == comm && !fault->aborted;
    if (call == ABORT || call == DESTROY) {
      fault->aborted |= ours;
    } else if (call == GET_ERROR) {
      if (ours && fault->mode == FAIL_ASYNC && async_error) {
        fault->hits++;
        result = *async_error = ncclSystemError;
      }
    } else if (fault->mode == DELAY && fault->calls >> call & 1) {
      fault->hits++;
      sleep_in(fault, fault->delay_us);
    } else if (fault->mode && !fault->caught && fault->calls >> call & 1) {
      fault->caught = 1;
      fault->comm = comm;
      fault->hits += fault->mode != FAIL_ASYNC;
      if (fault->mode == FAIL || (fault->mode == HANG && sleep_in(fault, -1))) result = ncclSystemError;
    }
  }
  unlock();
  return result;
}

#define INTERPOSE(call, name, async_error, parameters, arguments)                         \
  static ncclResult_t hook_##name parameters {                                            \
    ncclResult_t(*next) parameters = resolve(call);                                       \
    ncclResult_t injected = inject(call, comm, async_error);                              \
    if (injected != ncclSuccess) return call == GET_ERROR ? ncclSuccess : injected;       \
    return next ? next arguments : ncclSystemError;                                       \
  }                                                                                       \
  EXPORT ncclResult_t name parameters {                                                   \
    ncclResult_t(*next) parameters = __atomic_load_n(&entry[call], __ATOMIC_RELAXED);     \
    return next arguments;                                                                \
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

#define EACH_CALL(f)                                                                        \
  {f(ncclAllReduce), f(ncclReduceScatter),     f(ncclAllGather), f(ncclBroadcast), f(ncclSend), \
   f(ncclRecv),      f(ncclCommGetAsyncError), f(ncclCommAbort), f(ncclCommDestroy)}
#define HOOK(name) hook_##name
#define NAME(name) #name
static void *entry[CALLS] = EACH_CALL(HOOK);
static void *const hooks[CALLS] = EACH_CALL(HOOK);
static const char *const names[CALLS] = EACH_CALL(NAME);

/* Returns the fault's slot, or -1 if all are taken. */
EXPORT int trainquake_arm(int mode, unsigned calls, long delay_us) {
  int slot = 0;
  lock();
  while (slot < SLOTS && (faults[slot].mode || faults[slot].sleepers)) slot++;
  if (slot < SLOTS) faults[slot] = (struct fault){.mode = mode, .calls = calls, .delay_us = delay_us};
  route();
  unlock();
  return slot < SLOTS ? slot : -1;
}

EXPORT void trainquake_disarm(int slot) {
  lock();
  faults[slot].mode = FREE;
  route();
  unlock();
}

EXPORT long trainquake_hits(int slot) { return __atomic_load_n(&faults[slot].hits, __ATOMIC_RELAXED); }

EXPORT int trainquake_aborted(int slot) { return __atomic_load_n(&faults[slot].aborted, __ATOMIC_RELAXED); }
