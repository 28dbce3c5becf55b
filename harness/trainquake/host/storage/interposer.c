/* Preloaded into the job, to ask the agent before each file operation under the checkpoint folder.
 * watcher.py is the other end. It may hold an operation up, fail it, or have a write made in two halves.
 *
 * Any of these functions may be called with a lock held, in a signal handler or on a small stack.
 * It names no version of any symbol, and none that new headers rename, so one build loads whatever the host's glibc.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#undef _TIME_BITS
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include "basics.h"
#include "python_stack.h"
#include "requests.h"

/* Before glibc 2.34, only a program with threads has it. */
#pragma weak pthread_testcancel

#define FUNCTIONS(X) \
  X(openat64) X(fopen) X(read) X(write) X(pwrite) X(writev) X(fwrite) X(sendfile) X(ftruncate) X(fsync) X(fdatasync) \
  X(syncfs) X(sync) X(mkdirat) X(unlinkat) X(symlinkat) X(linkat) X(renameat) X(mkostemps) X(mkdtemp) X(setenv)

static APART void *next_after_ours(const char *name) {
  int before = errno;
  void *found = dlsym(RTLD_NEXT, name);
  errno = before;
  return found;
}

/* dlsym takes the loader's lock. So it is called at the start, unless another library's own start comes first. */
#define DEFINE(name)                             \
  static __typeof__(name) *real_##name(void) {   \
    static __typeof__(name) *found;              \
    if (!found) found = next_after_ours(#name);  \
    return found;                                \
  }
FUNCTIONS(DEFINE)
#define REAL(name) real_##name()
#define FIND(name) REAL(name);

__attribute__((constructor)) static void start(void) {
  int before = errno;
  FUNCTIONS(FIND)
  for (int index = 0; index < VARIABLES; index++) {
    /* A copy, since a program that sets its title overwrites these. */
    const char *value = getenv(variable_names[index]);
    variables[index] = value ? strdup(value) : NULL;
  }
  errno = before;
}

/* A warm start sets its variables after the fork, and a launcher's rank learns its attempt late. */
EXPORT int setenv(const char *name, const char *value, int overwrite) {
  int result = REAL(setenv)(name, value, overwrite);
  for (int index = 0; !result && index < VARIABLES; index++)
    if (!strcmp(name, variable_names[index])) variables[index] = getenv(name);
  return result;
}

/* The real call is made with cancellation off, so a thread that is to be cancelled there is cancelled here. */
static void cancellation_point(void) {
  if (pthread_testcancel) pthread_testcancel();
}

#define ASKED(request, kind, size, call) tell(request, ask(request, kind, size) ? (call) : -1)
/* `found` is a request, or null for what is not watched. */
#define WATCHED(found, kind, size, call, otherwise)                         \
  ({                                                                        \
    struct request *request = (found);                                      \
    long result = request ? ASKED(request, kind, size, call) : (otherwise); \
    finish(request);                                                        \
    result;                                                                 \
  })
#define ON_NAME(kind, folder, name, call) WATCHED(request_for_name(folder, name), kind, 0, call, call)

/* `call` is to write `part` bytes, from byte `done` on. */
#define WRITTEN_IN_PARTS(request, fd, size, call)                                          \
  ({                                                                                       \
    size_t done = 0, part, wanted = (size);                                                \
    ssize_t count;                                                                         \
    do {                                                                                   \
      int may_write = ask(request, "write", wanted - done);                                \
      part = request->answer.allowed;                                                      \
      count = tell(request, may_write ? (call) : -1);                                      \
    } while (count > 0 && (done += count) < wanted && (size_t)count == part);              \
    if (done && RAW(SYS_fcntl, fd, F_GETFL) & O_DSYNC) ASKED(request, "fsync", 0, 0);      \
    done ? (ssize_t)done : count;                                                          \
  })

#define WRITTEN(fd, size, call, whole_call)                                                             \
  ({                                                                                                    \
    cancellation_point();                                                                               \
    struct request *request = (size) && (size) <= SSIZE_MAX ? request_for_fd(fd, S_IFREG) : NULL;       \
    ssize_t written = request ? WRITTEN_IN_PARTS(request, fd, size, call) : (whole_call);               \
    finish(request);                                                                                    \
    written;                                                                                            \
  })

/* Reads count only while the rank is starting. Later ones are of data. */
static int may_read(const char *kind, int fd) {
  return !trainquake_rank.loading || WATCHED(request_for_fd(fd, S_IFREG), kind, 0, 0, 0) == 0;
}

enum target { ABSENT, REGULAR, OTHER };

/* An OTHER is not followed: opening a pipe may wait for ever, and has to be open to cancellation. */
static APART enum target target_of(int folder, const char *name) {
  struct stat status;
  long error = RAW(SYS_newfstatat, folder, name, &status, 0);
  return error == -ENOENT ? ABSENT : !error && S_ISREG(status.st_mode) ? REGULAR : OTHER;
}

/* The run owns a file only if it has created it. */
static void claim(struct request *request, int fd) {
  if (!request) note_fd(RAW(SYS_fcntl, fd, F_GETFL) & O_DSYNC ? "note-created-synchronous" : "note-created", fd);
  else if (!RAW(SYS_fstat, fd, &request->status)) request->outcome.created = request->status.st_ino;
}

/* Only O_EXCL shows that no other program has just made it. */
static int create(struct request *request, enum target target, int folder, const char *name, int flags, mode_t mode) {
  if (target == ABSENT && flags & O_CREAT) {
    int before = errno, fd = REAL(openat64)(folder, name, flags | O_EXCL, mode);
    if (fd >= 0) claim(request, fd);
    if (fd >= 0 || errno != EEXIST || flags & O_EXCL) return fd;
    errno = before;
  }
  return REAL(openat64)(folder, name, flags, mode);
}

static int opened(int folder, const char *name, int flags, mode_t mode) {
  int writes = (flags & O_ACCMODE) != O_RDONLY && !(flags & O_PATH);
  enum target target = writes && flags & (O_CREAT | O_TRUNC) && !(flags & O_APPEND) ? target_of(folder, name) : OTHER;
  if (target != OTHER) {
    cancellation_point();
    return WATCHED(request_for_name(folder, name), "create", 0, create(request, target, folder, name, flags, mode),
                   create(NULL, target, folder, name, flags, mode));
  }
  int fd = REAL(openat64)(folder, name, flags, mode);
  if (fd < 0 || writes || flags & O_PATH || may_read("open", fd)) return fd;
  RAW(SYS_close, fd);
  return -1;
}

#define MODE                                                              \
  ({                                                                      \
    va_list rest;                                                         \
    va_start(rest, flags);                                                \
    int has_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;   \
    mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;                    \
    va_end(rest);                                                         \
    mode;                                                                 \
  })
EXPORT int open(const char *name, int flags, ...) { return opened(AT_FDCWD, name, flags, MODE); }
EXPORT int openat(int folder, const char *name, int flags, ...) { return opened(folder, name, flags, MODE); }
EXPORT int creat(const char *name, mode_t mode) { return opened(AT_FDCWD, name, O_WRONLY | O_CREAT | O_TRUNC, mode); }

static int create_stream(struct request *request, enum target target, const char *name, const char *mode, FILE **file) {
  if (!(*file = REAL(fopen)(name, mode))) return -1;
  if (target == ABSENT) claim(request, fileno(*file));
  return 0;
}

EXPORT FILE *fopen(const char *name, const char *mode) {
  FILE *file = NULL;
  enum target target = *mode == 'w' ? target_of(AT_FDCWD, name) : OTHER;
  if (target != OTHER) {
    WATCHED(request_for_name(AT_FDCWD, name), "create", 0, create_stream(request, target, name, mode, &file),
            create_stream(NULL, target, name, mode, &file));
  } else if ((file = REAL(fopen)(name, mode)) && *mode == 'r' && !may_read("open", fileno(file))) {
    int error = errno;
    fclose(file);
    errno = error;
    return NULL;
  }
  return file;
}

/* The C library opens these by itself, so they are only noted. */
EXPORT int mkostemps(char *pattern, int suffix, int flags) {
  int fd = REAL(mkostemps)(pattern, suffix, flags);
  if (fd >= 0 && !(flags & O_APPEND)) claim(NULL, fd);
  return fd;
}

EXPORT char *mkdtemp(char *pattern) {
  char *name = REAL(mkdtemp)(pattern);
  if (name) note_new_folder(AT_FDCWD, name);
  return name;
}

EXPORT ssize_t read(int fd, void *data, size_t size) { return may_read("read", fd) ? REAL(read)(fd, data, size) : -1; }

EXPORT ssize_t write(int fd, const void *data, size_t size) {
  return WRITTEN(fd, size, REAL(write)(fd, (const char *)data + done, part), REAL(write)(fd, data, size));
}

EXPORT ssize_t pwrite(int fd, const void *data, size_t size, off_t at) {
  return WRITTEN(fd, size, REAL(pwrite)(fd, (const char *)data + done, part, at + done), REAL(pwrite)(fd, data, size, at));
}

/* 0 for pieces that the kernel will refuse. */
static size_t total_of(const struct iovec *pieces, int count) {
  size_t total = 0;
  for (int index = 0; count <= IOV_MAX && index < count; index++)
    if (__builtin_add_overflow(total, trainquake_word_at((uintptr_t)pieces + index * sizeof *pieces + sizeof(void *)), &total))
      return 0;
  return total;
}

static ssize_t write_pieces(int fd, const struct iovec *piece, size_t skipped, size_t size) {
  size_t total = 0;
  for (; total < size; piece++) {
    if (skipped >= piece->iov_len) {
      skipped -= piece->iov_len;
      continue;
    }
    size_t part = piece->iov_len - skipped < size - total ? piece->iov_len - skipped : size - total;
    ssize_t written = REAL(write)(fd, (const char *)piece->iov_base + skipped, part);
    if (written < 0) return total ? (ssize_t)total : -1;
    total += written, skipped = 0;
    if ((size_t)written < part) break;
  }
  return total;
}

/* It stays one call, which others cannot come between, unless the agent cuts it. */
EXPORT ssize_t writev(int fd, const struct iovec *pieces, int length) {
  size_t size = may_be_watched(fd, S_IFREG) ? total_of(pieces, length) : 0;
#define WHOLE_WRITEV REAL(writev)(fd, pieces, length)
  return WRITTEN(fd, size, part == size ? WHOLE_WRITEV : write_pieces(fd, pieces, done, part), WHOLE_WRITEV);
}

/* The C library's own writes cannot be seen, so nothing is left in its buffer. */
EXPORT size_t fwrite(const void *data, size_t size, size_t items, FILE *file) {
  int before = errno, fd = fileno(file);
  errno = before;
  size_t total;
  int has_size = !__builtin_mul_overflow(size, items, &total) && total && total <= SSIZE_MAX;
  if (!has_size || !may_be_watched(fd, S_IFREG)) return REAL(fwrite)(data, size, items, file);
  cancellation_point();
  struct request *request = request_for_fd(fd, S_IFREG);
  if (!request) return REAL(fwrite)(data, size, items, file);
  /* The real one holds this lock too, so that threads do not mix their writes. */
  flockfile(file);
  ssize_t written = WRITTEN_IN_PARTS(
      request, fd, total, REAL(fwrite)((const char *)data + done, 1, part, file) < part || fflush(file) ? -1 : (ssize_t)part);
  funlockfile(file);
  finish(request);
  return written < 0 ? 0 : written / size;
}

/* Callers ask for far more than the source has, and half of that would be all of it. */
static APART size_t at_most(int source, size_t size) {
  struct stat status;
  int is_less = !RAW(SYS_fstat, source, &status) && status.st_size > 0 && (size_t)status.st_size < size;
  return is_less && S_ISREG(status.st_mode) ? (size_t)status.st_size : size;
}

EXPORT ssize_t sendfile(int fd, int source, off_t *at, size_t size) {
  size_t likely = at_most(source, size);
  return WRITTEN(fd, likely, REAL(sendfile)(fd, source, at, part), REAL(sendfile)(fd, source, at, size));
}

EXPORT ssize_t copy_file_range(int source, off64_t *from, int fd, off64_t *at, size_t size, unsigned flags) {
  size_t likely = at_most(source, size);
#define COPY(count) syscall(SYS_copy_file_range, source, from, fd, at, count, flags)
  return WRITTEN(fd, likely, COPY(part), COPY(size));
}

EXPORT int ftruncate(int fd, off_t size) {
  return WATCHED(request_for_fd(fd, 0), "truncate", size, REAL(ftruncate)(fd, size), REAL(ftruncate)(fd, size));
}

static int synced_unwatched(int fd, int (*real)(int)) {
  int result = real(fd);
  if (!result) note_fd("note-synced", fd);
  return result;
}

static int synced(int fd, int (*real)(int)) {
  cancellation_point();
  return WATCHED(request_for_fd(fd, 0), "fsync", 0, real(fd), synced_unwatched(fd, real));
}

EXPORT int fsync(int fd) { return synced(fd, REAL(fsync)); }
EXPORT int fdatasync(int fd) { return synced(fd, REAL(fdatasync)); }
EXPORT int syncfs(int fd) { return WATCHED(begin(), "sync", 0, REAL(syncfs)(fd), REAL(syncfs)(fd)); }
EXPORT void sync(void) { WATCHED(begin(), "sync", 0, (REAL(sync)(), 0), (REAL(sync)(), 0)); }

static int mkdir_unwatched(int folder, const char *name, mode_t mode) {
  int result = REAL(mkdirat)(folder, name, mode);
  if (!result) note_new_folder(folder, name);
  return result;
}

EXPORT int mkdirat(int folder, const char *name, mode_t mode) {
  return WATCHED(request_for_name(folder, name), "mkdir", 0, REAL(mkdirat)(folder, name, mode),
                 mkdir_unwatched(folder, name, mode));
}

EXPORT int unlinkat(int folder, const char *name, int flags) {
  return ON_NAME("delete", folder, name, REAL(unlinkat)(folder, name, flags));
}

static int unlink_or_rmdir(const char *name) {
  int before = errno, result = REAL(unlinkat)(AT_FDCWD, name, 0);
  if (!result || errno != EISDIR) return result;
  errno = before;
  return REAL(unlinkat)(AT_FDCWD, name, AT_REMOVEDIR);
}

EXPORT int remove(const char *name) { return ON_NAME("delete", AT_FDCWD, name, unlink_or_rmdir(name)); }

EXPORT int symlinkat(const char *target, int folder, const char *name) {
  return ON_NAME("symlink", folder, name, REAL(symlinkat)(target, folder, name));
}

EXPORT int linkat(int old_folder, const char *old, int folder, const char *name, int flags) {
  struct request *found = request_for_name(folder, name);
  if (found) resolve(found, old_folder, old, found->to);
#define LINK REAL(linkat)(old_folder, old, folder, name, flags)
  return WATCHED(found, "link", 0, LINK, LINK);
}

EXPORT int renameat2(int old_folder, const char *old, int folder, const char *name, unsigned flags) {
  struct request *found = begin();
  int watched = found && resolve(found, old_folder, old, found->path) + resolve(found, folder, name, found->to);
#define RENAME (flags ? syscall(SYS_renameat2, old_folder, old, folder, name, flags) : REAL(renameat)(old_folder, old, folder, name))
  return WATCHED(unless_unwatched(found, watched), "rename", 0, RENAME, RENAME);
}

EXPORT int mkstemp(char *pattern) { return mkostemps(pattern, 0, 0); }
EXPORT int mkstemps(char *pattern, int suffix) { return mkostemps(pattern, suffix, 0); }
EXPORT int mkostemp(char *pattern, int flags) { return mkostemps(pattern, 0, flags); }
EXPORT int mkdir(const char *name, mode_t mode) { return mkdirat(AT_FDCWD, name, mode); }
EXPORT int unlink(const char *name) { return unlinkat(AT_FDCWD, name, 0); }
EXPORT int rmdir(const char *name) { return unlinkat(AT_FDCWD, name, AT_REMOVEDIR); }
EXPORT int symlink(const char *target, const char *name) { return symlinkat(target, AT_FDCWD, name); }
EXPORT int link(const char *old, const char *name) { return linkat(AT_FDCWD, old, AT_FDCWD, name, 0); }
EXPORT int rename(const char *old, const char *name) { return renameat2(AT_FDCWD, old, AT_FDCWD, name, 0); }
EXPORT int renameat(int old_folder, const char *old, int folder, const char *name) {
  return renameat2(old_folder, old, folder, name, 0);
}

#define ALSO_AS_64(name) EXPORT __typeof__(name##64) name##64 __attribute__((alias(#name)))
ALSO_AS_64(open);
ALSO_AS_64(openat);
ALSO_AS_64(creat);
ALSO_AS_64(fopen);
ALSO_AS_64(mkstemp);
ALSO_AS_64(mkstemps);
ALSO_AS_64(mkostemp);
ALSO_AS_64(mkostemps);
ALSO_AS_64(pwrite);
ALSO_AS_64(sendfile);
ALSO_AS_64(ftruncate);
