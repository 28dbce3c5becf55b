/* Preloaded into the job, last of all. It shows the job its private copies of older files, and where the kernel
 * holds no calls, it asks the agent before each change.
 *
 * It takes no lock, does not allocate and has small frames, so it may be called from a signal handler or after a
 * vfork. It makes most system calls itself, since an allocator that is starting up may call it before dlsym works.
 */
#include "../system/interposing.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ALSO_AS(other, name) extern EXPORT void also_as_##other(void) __asm__(#other) __attribute__((alias(#name)))
#define VARIABLE "TRAINQUAKE_GUARD"
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wattribute-alias"

/* As in caller.py, seccomp.py and wire.py. */
enum { STACK_SIGNAL = 60, PRESENCE = 3917, GREET = -1, LOCATE = -2 };

/* view.py writes it. */
struct table {
  /* By a call's number: a bit for each argument that is a string, if it may change a file. */
  unsigned char calls[512];
  /* By the checksum of a path's part: whether it may be diverted. */
  volatile unsigned char names[1 << 16], in_use;
};
enum { UNAVAILABLE = 0x80 };

struct guard {
  /* Null outside a run. */
  const struct table *table;
  int kernel_holds_calls;
  char variable[sizeof VARIABLE + 108];
};

struct reply {
  long is_done, result;
  int descriptor;
  size_t length;
};

/* These return the kernel's own result, which is minus the error, and leave errno alone. */
long kernel(long number, const long arguments[6]);
#define LONGS(a, b, c, d, e, f, ...) ((long[6]){(long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f)})
#define KERNEL(name, ...) kernel(SYS_##name, LONGS(__VA_ARGS__, 0, 0, 0, 0, 0, 0))
long guarded(long number, const long arguments[6]);
/* Whether an open with these flags leaves every named file as it is. */
int only_reads(int flags);

/* As the C library would return that. */
long with_errno(long result);
#define GUARDED(name, ...) with_errno(guarded(SYS_##name, LONGS(__VA_ARGS__, 0, 0, 0, 0, 0, 0)))

/* EFAULT or ENAMETOOLONG if the kernel could not read that path, and otherwise 0. */
int error_in(const char *path);

const struct guard *the_guard(void);
struct reply ask(long number, const long arguments[6], int strings, char *text, size_t room);

/* A signal would interrupt a call that the kernel holds, and programs do not expect EINTR from a rename. */
unsigned long hold_signals(void);
void release_signals(unsigned long before);

struct located {
  const char *path;
  char *memory;
  int error;
};
/* As `follows`: links are followed, and a private copy is given under its original name. */
enum { AS_THE_JOB_NAMES_IT = 2 };
struct located locate(int folder, const char *path, int follows);
void release(struct located located);
int is_diverted(const char *name);

/* Makes `call`, in which `there` is where the path leads in the job's view. */
#define IN_VIEW(folder, name, follows, failure, call)             \
  ({                                                              \
    struct located located = locate(folder, name, follows);       \
    const char *there = located.path;                             \
    if (located.error) errno = located.error;                     \
    __typeof__(call) outcome = located.error ? failure : (call);  \
    release(located);                                             \
    outcome;                                                      \
  })
