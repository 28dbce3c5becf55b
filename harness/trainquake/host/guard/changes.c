/* The calls that may change a file by its name. calls.py lists the system calls behind them. */
#include "interposer.h"
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>
#include <utime.h>

INTERPOSES(freopen)
INTERPOSES(fopen)
INTERPOSES(sem_unlink)
INTERPOSES(sem_open)

#define BIT(signal) (1ul << ((signal) - 1))
/* The C library has the two after SIGSYS for its threads. */
#define NEVER_HELD (BIT(SIGSEGV) | BIT(SIGBUS) | BIT(SIGSYS) | BIT(32) | BIT(33) | BIT(STACK_SIGNAL))

unsigned long hold_signals(void) {
  unsigned long held = the_guard()->kernel_holds_calls ? ~NEVER_HELD : 0, before = 0;
  KERNEL(rt_sigprocmask, SIG_BLOCK, &held, &before, sizeof held);
  return before;
}

void release_signals(unsigned long before) { KERNEL(rt_sigprocmask, SIG_SETMASK, &before, 0, sizeof before); }

#define WITHOUT_SIGNALS(call) ({ unsigned long before = hold_signals(); __typeof__(call) result = (call); release_signals(before); result; })

/* To open one may take for ever, and a signal has to be able to end that. */
static int is_a_pipe(long folder, const char *name) {
  struct stat status;
  return !KERNEL(newfstatat, folder, name, &status) && S_ISFIFO(status.st_mode);
}

int only_reads(int flags) {
  return flags & (O_PATH | (O_TMPFILE & ~O_DIRECTORY)) || !(flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC));
}

/* A new descriptor is the lowest that is free, which the socket to the agent was. */
static long as_opened(int descriptor, int flags) {
  long lowest = KERNEL(fcntl, descriptor, F_DUPFD_CLOEXEC, 0);
  if (lowest >= 0) KERNEL(close, lowest < descriptor ? descriptor : lowest);
  if (lowest >= 0 && lowest < descriptor) descriptor = lowest;
  KERNEL(fcntl, descriptor, F_SETFD, flags & O_CLOEXEC ? FD_CLOEXEC : 0);
  return descriptor;
}

typedef long way_t(long number, const long arguments[6]);

static __typeof__(openat) *real_openat;
__attribute__((constructor)) static void find_openat(void) { real_openat = dlsym(RTLD_NEXT, "openat"); }

/* A thread that waits in the C library's open, as at a pipe, can be cancelled. */
static long cancellable(long number, const long a[6]) {
  if (!real_openat) return kernel(number, a);
  int before = errno;
  long result = real_openat(a[0], (const char *)a[1], a[2], a[3]);
  if (result < 0) result = -errno;
  errno = before;
  return result;
}

static long in_view(way_t *make, long number, const long a[6], int follows) {
  struct located located = locate(a[0], (const char *)a[1], follows);
  long result = located.error ? -located.error : make(number, LONGS(a[0], located.path, a[2], a[3], a[4], a[5]));
  release(located);
  return result;
}

/* `make` makes the call, once it may be made. */
static long guarded_by(way_t *make, long number, const long a[6]) {
  const struct guard *guard = the_guard();
  if (!guard->table || number < 0 || number >= (long)sizeof guard->table->calls) return make(number, a);
#ifdef SYS_open
  if (number == SYS_open) return guarded(SYS_openat, LONGS(AT_FDCWD, a[0], a[1], a[2], 0, 0));
#endif
  if (number == SYS_openat && only_reads(a[2])) return in_view(make, number, a, !(a[2] & O_NOFOLLOW));
  if (number == SYS_newfstatat) return in_view(make, number, a, !(a[3] & AT_SYMLINK_NOFOLLOW));
  if (number == SYS_statx) return in_view(make, number, a, !(a[2] & AT_SYMLINK_NOFOLLOW));
  if (number == SYS_faccessat || number == SYS_readlinkat) return in_view(make, number, a, number == SYS_faccessat);
  int strings = guard->table->calls[number];
  if (!strings || (guard->kernel_holds_calls && number == SYS_openat && is_a_pipe(a[0], (const char *)a[1]))) return make(number, a);
  if (strings == UNAVAILABLE) return -ENOSYS;
  if (guard->kernel_holds_calls) return WITHOUT_SIGNALS(make(number, a));
  struct reply reply = ask(number, a, strings, NULL, 0);
  if (reply.descriptor >= 0) return as_opened(reply.descriptor, number == SYS_openat ? a[2] : 0);
  return reply.is_done ? reply.result : make(number, a);
}

long guarded(long number, const long arguments[6]) { return guarded_by(kernel, number, arguments); }

/* It reads six arguments however many there are, as the C library's does. */
EXPORT __attribute__((no_sanitize_address)) long syscall(long number, ...) {
  long arguments[6];
  va_list given;
  va_start(given, number);
  for (int index = 0; index < 6; index++) arguments[index] = va_arg(given, long);
  va_end(given);
  return with_errno(guarded(number, arguments));
}

#define OPENED(...) with_errno(guarded_by(cancellable, SYS_openat, LONGS(__VA_ARGS__, 0, 0, 0)))
#define MODE ({ va_list rest; va_start(rest, flags); mode_t mode = va_arg(rest, mode_t); va_end(rest); mode; })
EXPORT int open(const char *name, int flags, ...) { return OPENED(AT_FDCWD, name, flags, MODE); }
EXPORT int openat(int folder, const char *name, int flags, ...) { return OPENED(folder, name, flags, MODE); }
EXPORT int __open_2(const char *name, int flags) { return OPENED(AT_FDCWD, name, flags); }
EXPORT int __openat_2(int folder, const char *name, int flags) { return OPENED(folder, name, flags); }
EXPORT int creat(const char *name, mode_t mode) { return OPENED(AT_FDCWD, name, O_WRONLY | O_CREAT | O_TRUNC, mode); }
EXPORT int truncate(const char *name, off_t size) { return GUARDED(truncate, name, size); }
EXPORT int mkdirat(int folder, const char *name, mode_t mode) { return GUARDED(mkdirat, folder, name, mode); }
EXPORT int mkdir(const char *name, mode_t mode) { return GUARDED(mkdirat, AT_FDCWD, name, mode); }
EXPORT int unlinkat(int folder, const char *name, int flags) { return GUARDED(unlinkat, folder, name, flags); }
EXPORT int unlink(const char *name) { return GUARDED(unlinkat, AT_FDCWD, name); }
EXPORT int rmdir(const char *name) { return GUARDED(unlinkat, AT_FDCWD, name, AT_REMOVEDIR); }
EXPORT int symlinkat(const char *target, int folder, const char *name) { return GUARDED(symlinkat, target, folder, name); }
EXPORT int symlink(const char *target, const char *name) { return GUARDED(symlinkat, target, AT_FDCWD, name); }
EXPORT int linkat(int from, const char *old, int to, const char *name, int flags) { return GUARDED(linkat, from, old, to, name, flags); }
EXPORT int link(const char *old, const char *name) { return GUARDED(linkat, AT_FDCWD, old, AT_FDCWD, name); }
EXPORT int renameat2(int from, const char *old, int to, const char *name, unsigned flags) { return GUARDED(renameat2, from, old, to, name, flags); }
EXPORT int renameat(int from, const char *old, int to, const char *name) { return GUARDED(renameat, from, old, to, name); }
EXPORT int rename(const char *old, const char *name) { return GUARDED(renameat, AT_FDCWD, old, AT_FDCWD, name); }
EXPORT int chmod(const char *name, mode_t mode) { return GUARDED(fchmodat, AT_FDCWD, name, mode); }

EXPORT int remove(const char *name) {
  long result = guarded(SYS_unlinkat, LONGS(AT_FDCWD, name, 0, 0, 0, 0));
  return result == -EISDIR ? GUARDED(unlinkat, AT_FDCWD, name, AT_REMOVEDIR) : with_errno(result);
}

EXPORT int fchmodat(int folder, const char *name, mode_t mode, int flags) {
  struct stat status;
  if (flags & ~AT_SYMLINK_NOFOLLOW) return with_errno(-EINVAL);
  if (flags && GUARDED(newfstatat, folder, name, &status, flags)) return -1;
  return flags && S_ISLNK(status.st_mode) ? with_errno(-EOPNOTSUPP) : GUARDED(fchmodat, folder, name, mode);
}

/* The agent does not carry these out, so they are given the private copy's own path. */
#define FOLLOWS (!(flags & AT_SYMLINK_NOFOLLOW))
static int change_owner(int folder, const char *name, uid_t user, gid_t group, int flags) {
  return IN_VIEW(folder, name, FOLLOWS, -1, GUARDED(fchownat, folder, there, user, group, flags));
}
static int change_times(int folder, const char *name, const struct timespec times[2], int flags) {
  return IN_VIEW(folder, name, FOLLOWS, -1, GUARDED(utimensat, folder, there, times, flags));
}
EXPORT int fchownat(int folder, const char *name, uid_t user, gid_t group, int flags) { return change_owner(folder, name, user, group, flags); }
EXPORT int chown(const char *name, uid_t user, gid_t group) { return change_owner(AT_FDCWD, name, user, group, 0); }
EXPORT int lchown(const char *name, uid_t user, gid_t group) { return change_owner(AT_FDCWD, name, user, group, AT_SYMLINK_NOFOLLOW); }
EXPORT int utimensat(int folder, const char *name, const struct timespec times[2], int flags) { return change_times(folder, name, times, flags); }
EXPORT int futimens(int descriptor, const struct timespec times[2]) { return descriptor < 0 ? with_errno(-EBADF) : change_times(descriptor, NULL, times, 0); }

EXPORT int utimes(const char *name, const struct timeval given[2]) {
  if (!given) return change_times(AT_FDCWD, name, NULL, 0);
  return change_times(AT_FDCWD, name, (struct timespec[]){{given[0].tv_sec, given[0].tv_usec * 1000}, {given[1].tv_sec, given[1].tv_usec * 1000}}, 0);
}

EXPORT int utime(const char *name, const struct utimbuf *given) {
  return change_times(AT_FDCWD, name, given ? (struct timespec[]){{given->actime, 0}, {given->modtime, 0}} : NULL, 0);
}

/* The C library's own calls cannot be seen, so the functions from here on make theirs through `guarded`. */

static int flags_of(const char *mode) {
  int flags = *mode == 'w' ? O_WRONLY | O_CREAT | O_TRUNC : *mode == 'a' ? O_WRONLY | O_CREAT | O_APPEND : O_RDONLY;
  for (; *mode && *mode != ','; mode++) {
    if (*mode == '+') flags = (flags & ~O_ACCMODE) | O_RDWR;
    flags |= *mode == 'x' ? O_EXCL : *mode == 'e' ? O_CLOEXEC : 0;
  }
  return flags;
}

static FILE *stream_of(const char *name, const char *mode, FILE *old) {
  return old ? REAL(freopen)(name, mode, old) : REAL(fopen)(name, mode);
}

static FILE *open_stream(const char *name, const char *mode, FILE *old) {
  const struct guard *guard = the_guard();
  int flags = flags_of(mode);
  if (!name || only_reads(flags)) return IN_VIEW(AT_FDCWD, name, 1, NULL, stream_of(there, mode, old));
  if (!guard->table || is_a_pipe(AT_FDCWD, name)) return stream_of(name, mode, old);
  if (guard->kernel_holds_calls) return WITHOUT_SIGNALS(stream_of(name, mode, old));
  int descriptor = GUARDED(openat, AT_FDCWD, name, flags, 0666);
  if (descriptor < 0) return NULL;
  if ((flags & (O_APPEND | O_RDWR)) == O_APPEND) KERNEL(lseek, descriptor, 0, SEEK_END);
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  FILE *file = old ? stream_of(link, flags & O_EXCL ? "w+" : mode, old) : fdopen(descriptor, mode);
  if (old || !file) KERNEL(close, descriptor);
  return file;
}

EXPORT FILE *fopen(const char *name, const char *mode) { return open_stream(name, mode, NULL); }
EXPORT FILE *freopen(const char *name, const char *mode, FILE *old) { return open_stream(name, mode, old); }

/* With `flags` of -1 it makes a folder. */
static long temporary(char *pattern, int suffix, int flags) {
  static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  long start = (long)strlen(pattern) - suffix - 6, result = -EEXIST;
  if (suffix < 0 || start < 0 || memcmp(pattern + start, "XXXXXX", 6)) return with_errno(-EINVAL);
  for (int tries = 0; result == -EEXIST && tries < TMP_MAX; tries++) {
    unsigned long random = tries;
    KERNEL(getrandom, &random, sizeof random);
    for (int index = 0; index < 6; index++, random /= 62) pattern[start + index] = letters[random % 62];
    if (flags == -1) result = guarded(SYS_mkdirat, LONGS(AT_FDCWD, pattern, 0700, 0, 0, 0));
    else result = guarded(SYS_openat, LONGS(AT_FDCWD, pattern, (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL, 0600, 0, 0));
  }
  return with_errno(result);
}

EXPORT int mkstemp(char *pattern) { return temporary(pattern, 0, 0); }
EXPORT int mkostemp(char *pattern, int flags) { return temporary(pattern, 0, flags); }
EXPORT int mkstemps(char *pattern, int suffix) { return temporary(pattern, suffix, 0); }
EXPORT int mkostemps(char *pattern, int suffix, int flags) { return temporary(pattern, suffix, flags); }
EXPORT char *mkdtemp(char *pattern) { return temporary(pattern, 0, -1) < 0 ? NULL : pattern; }

static long shared_memory(long number, const char *name, int flags, mode_t mode) {
  char path[sizeof "/dev/shm/" + NAME_MAX];
  while (*name == '/') name++;
  if (strlen(name) > NAME_MAX) return with_errno(-ENAMETOOLONG);
  if (!*name || strchr(name, '/')) return with_errno(number == SYS_openat ? -EINVAL : -ENOENT);
  strcpy(stpcpy(path, "/dev/shm/"), name);
  return with_errno(guarded(number, LONGS(AT_FDCWD, path, flags, mode, 0, 0)));
}

EXPORT int shm_open(const char *name, int flags, mode_t mode) { return shared_memory(SYS_openat, name, flags | O_NOFOLLOW | O_CLOEXEC, mode); }
EXPORT int shm_unlink(const char *name) { return shared_memory(SYS_unlinkat, name, 0, 0); }
EXPORT int sem_unlink(const char *name) { return WITHOUT_SIGNALS(REAL(sem_unlink)(name)); }

EXPORT __attribute__((no_sanitize_address)) sem_t *sem_open(const char *name, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  mode_t mode = va_arg(rest, mode_t);
  unsigned value = va_arg(rest, unsigned);
  va_end(rest);
  return WITHOUT_SIGNALS(REAL(sem_open)(name, flags, mode, value));
}

ALSO_AS(open64, open);
ALSO_AS(openat64, openat);
ALSO_AS(__open64_2, __open_2);
ALSO_AS(__openat64_2, __openat_2);
ALSO_AS(creat64, creat);
ALSO_AS(truncate64, truncate);
ALSO_AS(fopen64, fopen);
ALSO_AS(freopen64, freopen);
ALSO_AS(mkstemp64, mkstemp);
ALSO_AS(mkostemp64, mkostemp);
ALSO_AS(mkstemps64, mkstemps);
ALSO_AS(mkostemps64, mkostemps);
