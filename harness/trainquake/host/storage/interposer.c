/* Preloaded into the job, to ask the agent before each file operation under the checkpoint folder.
 * watcher.py is the other end. It may hold an operation up, fail it, or have a write made in two halves.
 *
 * It names no version of any symbol, so that one build loads on any host, whatever its glibc.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define WEAK __attribute__((weak, visibility("default")))
#define REAL(name) ({ static __typeof__(name) *found; found ? found : (found = dlsym(RTLD_NEXT, #name)); })
#define MOST_FRAMES 60

/* The probe sets these. probe/storage.py has the same fields. */
EXPORT struct {
  int pid, thread, rank, global_rank, step, background_step, loading;
} trainquake_rank = {0, 0, -1, -1, -1, -1, 0};

/* Null outside Python. None of them runs bytecode, so none can run the job's signal handlers. */
WEAK int Py_IsInitialized(void), PyGILState_Ensure(void), PyFrame_GetLineNumber(void *);
WEAK void PyGILState_Release(int), Py_IncRef(void *), Py_DecRef(void *);
WEAK void PyErr_Fetch(void **, void **, void **), PyErr_Restore(void *, void *, void *);
WEAK void *PyGILState_GetThisThreadState(void), *PyEval_GetFrame(void), *PyFrame_GetBack(void *);
WEAK void *PyFrame_GetCode(void *), *PyObject_GetAttrString(void *, const char *);
WEAK const char *PyUnicode_AsUTF8(void *);

typedef char path_t[PATH_MAX];

struct request {
  int socket; /* -1 if the agent was not asked */
  int error;
  size_t allowed;
};

static int path_of(int fd, path_t path) {
  char link[40];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  ssize_t length = readlink(link, path, PATH_MAX - 1);
  path[length > 0 ? length : 0] = 0;
  return length > 0;
}

static int is_watched(const char *path) {
  const char *folder = getenv("TRAINQUAKE_STORAGE");
  size_t length = folder ? strlen(folder) : 0;
  return length && !strncmp(path, folder, length) && (path[length] == '/' || !path[length]);
}

/* Whether `name` is watched. Links are followed in its folder's path, and not in its last part. */
static int name_is_watched(int folder, const char *name, path_t path) {
  size_t length = strlen(name);
  while (length > 1 && name[length - 1] == '/') length--;
  size_t start = length;
  while (start && name[start - 1] != '/') start--;
  if (length >= PATH_MAX) return 0;
  snprintf(path, PATH_MAX, "%.*s.", (int)start, name);
  int before = errno, fd = syscall(SYS_openat, folder, path, O_PATH | O_CLOEXEC);
  int found = fd >= 0 && path_of(fd, path);
  if (fd >= 0) close(fd);
  errno = before;
  if (!found) return 0;
  size_t used = strlen(path);
  snprintf(path + used, PATH_MAX - used, "/%.*s", (int)(length - start), name + start);
  return is_watched(path);
}

/* `type` is S_IFREG, or 0 for any. What is opened for appending is a log. */
static int fd_is_watched(int fd, mode_t type, path_t path) {
  struct stat status;
  int before = errno;
  int found = !syscall(SYS_fstat, fd, &status) && status.st_nlink && (!type || (status.st_mode & S_IFMT) == type) &&
              path_of(fd, path) && is_watched(path) && !(fcntl(fd, F_GETFL) & O_APPEND);
  errno = before;
  return found;
}

static size_t add_stack(char *text, size_t used, size_t room) {
  if (!PyFrame_GetBack || !Py_IsInitialized() || !PyGILState_GetThisThreadState()) return used;
  int state = PyGILState_Ensure();
  void *type, *error, *trace;
  PyErr_Fetch(&type, &error, &trace);
  void *frame = PyEval_GetFrame();
  Py_IncRef(frame);
  for (int depth = 0; frame && depth < MOST_FRAMES && used + PATH_MAX < room; depth++) {
    void *code = PyFrame_GetCode(frame), *name = PyObject_GetAttrString(code, "co_filename");
    const char *file = name ? PyUnicode_AsUTF8(name) : NULL;
    if (file) used += snprintf(text + used, room - used, "%c%.4000s:%d", 0, file, PyFrame_GetLineNumber(frame));
    void *caller = PyFrame_GetBack(frame);
    Py_DecRef(name), Py_DecRef(code), Py_DecRef(frame);
    frame = caller;
  }
  Py_DecRef(frame);
  PyErr_Restore(type, error, trace);
  PyGILState_Release(state);
  return used;
}

static int number(int known, const char *variable) {
  const char *text = getenv(variable);
  return known >= 0 || !text ? known : atoi(text);
}

static int exchange(int socket, const void *said, size_t size, void *heard, size_t room) {
  ssize_t count;
  while ((count = send(socket, said, size, MSG_NOSIGNAL)) < 0 && errno == EINTR) continue;
  if (count < 0) return 0;
  while ((count = recv(socket, heard, room, 0)) < 0 && errno == EINTR) continue;
  return count == (ssize_t)room;
}

/* With no agent to ask, the operation goes ahead. */
static struct request ask(const char *kind, const char *path, const char *to, size_t size) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  const char *agent = getenv("TRAINQUAKE_AGENT"), *attempt = getenv("TRAINQUAKE_ATTEMPT");
  char text[6 * PATH_MAX];
  long answer[2];
  if (!agent || !attempt) return (struct request){-1, 0, size};
  snprintf(address.sun_path, sizeof address.sun_path, "%s.storage", agent);
  size_t used = snprintf(
      text, sizeof text, "%s %.40s %zu %d %d %d %d %d %d%c%s%c%s", kind, attempt, size, trainquake_rank.pid,
      trainquake_rank.pid && syscall(SYS_gettid) != trainquake_rank.thread,
      number(trainquake_rank.rank, "LOCAL_RANK"), number(trainquake_rank.global_rank, "RANK"),
      trainquake_rank.step, trainquake_rank.background_step, 0, path, 0, to);
  used = add_stack(text, used, sizeof text);
  int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), failed;
  while ((failed = connect(fd, (struct sockaddr *)&address, sizeof address)) && errno == EINTR) continue;
  if (!failed && exchange(fd, text, used, answer, sizeof answer)) return (struct request){fd, answer[0], answer[1]};
  if (fd >= 0) close(fd);
  return (struct request){-1, 0, size};
}

/* The agent answers once it has taken note of what the operation did. */
static long tell(struct request request, long result) {
  int error = request.error ? request.error : errno;
  long said = result < 0 ? error : 0;
  char heard;
  if (request.socket >= 0) exchange(request.socket, &said, sizeof said, &heard, 1), close(request.socket);
  errno = error;
  return result;
}

#define ASKED(kind, path, to, size, call) \
  ({ struct request request = ask(kind, path, to, size); tell(request, request.error ? -1 : (call)); })
#define ON_NAME(kind, folder, name, call) \
  ({ path_t path; name_is_watched(folder, name, path) ? ASKED(kind, path, "", 0, call) : (call); })
#define ON_FD(kind, fd, size, call) \
  ({ path_t path; fd_is_watched(fd, 0, path) ? ASKED(kind, path, "", size, call) : (call); })

/* `call` is to write `part` bytes, from byte `done` on. */
#define WRITTEN(fd, size, call)                                              \
  ({                                                                         \
    path_t path;                                                             \
    size_t done = 0, part = (size), wanted = part;                           \
    ssize_t count;                                                           \
    if (!wanted || !fd_is_watched(fd, S_IFREG, path)) count = (call);        \
    else {                                                                   \
      do {                                                                   \
        struct request request = ask("write", path, "", wanted - done);      \
        part = request.allowed;                                              \
        count = tell(request, request.error ? -1 : (call));                  \
      } while (count > 0 && (done += count) < wanted && (size_t)count == part); \
      if (done && fcntl(fd, F_GETFL) & O_DSYNC) ASKED("fsync", path, "", 0, 0); \
      if (done) count = done;                                                \
    }                                                                        \
    count;                                                                   \
  })

/* Reads count only while the rank is starting. Later ones are of data. */
static int may_read(const char *kind, int fd) {
  path_t path;
  return !trainquake_rank.loading || !fd_is_watched(fd, S_IFREG, path) || ASKED(kind, path, "", 0, 0) == 0;
}

static int opened(int folder, const char *name, int flags, mode_t mode) {
  if ((flags & O_ACCMODE) != O_RDONLY && flags & (O_CREAT | O_TRUNC) && !(flags & O_APPEND))
    return ON_NAME("create", folder, name, REAL(openat64)(folder, name, flags, mode));
  int fd = REAL(openat64)(folder, name, flags, mode);
  if (fd < 0 || (flags & O_ACCMODE) != O_RDONLY || flags & O_PATH || may_read("open", fd)) return fd;
  int error = errno;
  close(fd);
  errno = error;
  return -1;
}

#define MODE ({ va_list rest; va_start(rest, flags); mode_t mode = va_arg(rest, mode_t); va_end(rest); mode; })
EXPORT int open(const char *name, int flags, ...) { return opened(AT_FDCWD, name, flags, MODE); }
EXPORT int openat(int folder, const char *name, int flags, ...) { return opened(folder, name, flags, MODE); }

EXPORT FILE *fopen(const char *name, const char *mode) {
  FILE *file = NULL;
  if (*mode == 'w') ON_NAME("create", AT_FDCWD, name, (file = REAL(fopen)(name, mode)) ? 0 : -1);
  else if ((file = REAL(fopen)(name, mode)) && *mode == 'r' && !may_read("open", fileno(file))) {
    int error = errno;
    fclose(file);
    errno = error;
    return NULL;
  }
  return file;
}

EXPORT ssize_t read(int fd, void *data, size_t size) { return may_read("read", fd) ? REAL(read)(fd, data, size) : -1; }

EXPORT ssize_t write(int fd, const void *data, size_t size) {
  return WRITTEN(fd, size, REAL(write)(fd, (const char *)data + done, part));
}

EXPORT ssize_t pwrite(int fd, const void *data, size_t size, off_t at) {
  return WRITTEN(fd, size, REAL(pwrite)(fd, (const char *)data + done, part, at + done));
}

EXPORT ssize_t writev(int fd, const struct iovec *pieces, int count) {
  path_t path;
  ssize_t total = 0;
  if (!fd_is_watched(fd, S_IFREG, path)) return REAL(writev)(fd, pieces, count);
  for (int each = 0; each < count; each++) {
    ssize_t written = write(fd, pieces[each].iov_base, pieces[each].iov_len);
    if (written < 0) return total ? total : -1;
    total += written;
    if ((size_t)written < pieces[each].iov_len) break;
  }
  return total;
}

/* The C library's own writes cannot be seen, so nothing is left in its buffer. */
EXPORT size_t fwrite(const void *data, size_t size, size_t count, FILE *file) {
  path_t own;
  int before = errno, fd = fileno(file);
  errno = before;
  if (!size || !fd_is_watched(fd, S_IFREG, own)) return REAL(fwrite)(data, size, count, file);
  ssize_t written = WRITTEN(
      fd, size * count, REAL(fwrite)((const char *)data + done, 1, part, file) < part || fflush(file) ? -1 : (ssize_t)part);
  return written < 0 ? 0 : written / size;
}

/* Callers ask for far more than the source has, and half of that would be all of it. */
static size_t at_most(int source, size_t size) {
  struct stat status;
  int is_less = !syscall(SYS_fstat, source, &status) && status.st_size > 0 && (size_t)status.st_size < size;
  return is_less && S_ISREG(status.st_mode) ? (size_t)status.st_size : size;
}

EXPORT ssize_t sendfile(int fd, int source, off_t *at, size_t size) {
  return WRITTEN(fd, at_most(source, size), REAL(sendfile)(fd, source, at, part));
}

EXPORT ssize_t copy_file_range(int source, off64_t *from, int fd, off64_t *at, size_t size, unsigned flags) {
  return WRITTEN(fd, at_most(source, size), syscall(SYS_copy_file_range, source, from, fd, at, part, flags));
}

EXPORT int ftruncate(int fd, off_t size) { return ON_FD("truncate", fd, size, REAL(ftruncate)(fd, size)); }
EXPORT int fsync(int fd) { return ON_FD("fsync", fd, 0, REAL(fsync)(fd)); }
EXPORT int fdatasync(int fd) { return ON_FD("fsync", fd, 0, REAL(fdatasync)(fd)); }
EXPORT int syncfs(int fd) { return ASKED("sync", "", "", 0, REAL(syncfs)(fd)); }
EXPORT void sync(void) { ASKED("sync", "", "", 0, (REAL(sync)(), 0)); }

EXPORT int mkdirat(int folder, const char *name, mode_t mode) {
  return ON_NAME("mkdir", folder, name, REAL(mkdirat)(folder, name, mode));
}

EXPORT int unlinkat(int folder, const char *name, int flags) {
  return ON_NAME("delete", folder, name, REAL(unlinkat)(folder, name, flags));
}

EXPORT int symlinkat(const char *target, int folder, const char *name) {
  return ON_NAME("symlink", folder, name, REAL(symlinkat)(target, folder, name));
}

EXPORT int linkat(int old_folder, const char *old, int folder, const char *name, int flags) {
  return ON_NAME("link", folder, name, REAL(linkat)(old_folder, old, folder, name, flags));
}

EXPORT int renameat2(int old_folder, const char *old, int folder, const char *name, unsigned flags) {
  path_t from = "", to = "";
#define RENAME (flags ? syscall(SYS_renameat2, old_folder, old, folder, name, flags) : REAL(renameat)(old_folder, old, folder, name))
  int watched = name_is_watched(old_folder, old, from) | name_is_watched(folder, name, to);
  return watched ? ASKED("rename", from, to, 0, RENAME) : RENAME;
}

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
ALSO_AS_64(fopen);
ALSO_AS_64(pwrite);
ALSO_AS_64(sendfile);
ALSO_AS_64(ftruncate);
