/* Calls NCCL through the dynamic linker, as torch does, on a null communicator. */
#include <stddef.h>

int ncclAllReduce(void *, void *, size_t, int, int, void *, void *);
int ncclReduceScatter(void *, void *, size_t, int, int, void *, void *);
int ncclAllGather(void *, void *, size_t, int, void *, void *);
int ncclBroadcast(void *, void *, size_t, int, int, void *, void *);
int ncclBcast(void *, size_t, int, int, void *, void *);
int ncclSend(void *, size_t, int, int, void *, void *);
int ncclRecv(void *, size_t, int, int, void *, void *);
int ncclCommGetAsyncError(void *, int *);
int ncclCommAbort(void *);

int call(int number) {
  switch (number) {
    case 0: return ncclAllReduce(0, 0, 0, 0, 0, 0, 0);
    case 1: return ncclReduceScatter(0, 0, 0, 0, 0, 0, 0);
    case 2: return ncclAllGather(0, 0, 0, 0, 0, 0);
    case 3: return ncclBroadcast(0, 0, 0, 0, 0, 0, 0);
    case 4: return ncclBcast(0, 0, 0, 0, 0, 0);
    case 5: return ncclSend(0, 0, 0, 0, 0, 0);
    default: return ncclRecv(0, 0, 0, 0, 0, 0);
  }
}

/* The communicator's error, or minus the call's own. */
int async_error(void) {
  int error = 0, result = ncclCommGetAsyncError(0, &error);
  return result ? -result : error;
}

int give_up(void) { return ncclCommAbort(0); }
