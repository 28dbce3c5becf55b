/* The calls that only look a path up. They find the job's private copies, and miss what it has deleted. */
#include "interposer.h"
#include <dirent.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

INTERPOSES(faccessat)
INTERPOSES(eaccess)
INTERPOSES(statvfs)
INTERPOSES(opendir)
INTERPOSES(realpath)
INTERPOSES(readdir)
INTERPOSES(dlopen)

/* For a path that grows as its links are replaced, and for one link's target. */
#define PATH_ROOM (2 * PATH_MAX)
#define MEMORY (PATH_ROOM + PATH_MAX)

static int may_be_diverted(const char *part, size_t length) {
  const struct table *table = the_guard()->table;
  if (!table || !table->in_use) return 0;
  unsigned checksum = 0;
  while (length--) checksum = checksum * 31 + (unsigned char)*part++;
  return table->names[checksum % sizeof table->names];
}

/* Whether any part of the path may be diverted, or any part of a link that it leads through. */
static int may_lead_elsewhere(int folder, char *path, char *target) {
  int links = 0;
  for (char *part = path; *(part += strspn(part, "/"));) {
    char *end = part + strcspn(part, "/"), separator = *end;
    if (may_be_diverted(part, end - part)) return 1;
    *end = 0;
    long length = KERNEL(readlinkat, folder, path, target, PATH_MAX);
    *end = separator;
    if (length == -EINVAL) {
      part = end;
      continue;
    }
    if (length <= 0) return 0;
    if (*target == '/') part = path;
    if (++links > 40 || part - path + length + strlen(end) >= PATH_ROOM) return 1;
    memmove(part + length, end, strlen(end) + 1);
    memcpy(part, target, length);
  }
  return 0;
}

struct located locate(int folder, const char *path, int follows) {
  const struct table *table = the_guard()->table;
  struct located located = {path, NULL, 0};
  if (!table || !table->in_use || !path || error_in(path)) return located;
  long memory = KERNEL(mmap, 0, MEMORY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  if (memory < 0) return (struct located){path, NULL, -memory};
  char *text = located.memory = strcpy((char *)memory, path);
  if (!may_lead_elsewhere(folder, text, text + PATH_ROOM)) return located;
  struct reply reply = ask(LOCATE, LONGS(folder, path, follows, 0, 0, 0), 2, text, PATH_ROOM);
  text[reply.length] = 0;
  return (struct located){reply.length ? text : path, text, -reply.result};
}

void release(struct located located) {
  if (located.memory) KERNEL(munmap, located.memory, MEMORY);
}

EXPORT int fstatat(int folder, const char *name, struct stat *status, int flags) { return GUARDED(newfstatat, folder, name, status, flags); }
EXPORT int stat(const char *name, struct stat *status) { return GUARDED(newfstatat, AT_FDCWD, name, status); }
EXPORT int lstat(const char *name, struct stat *status) { return GUARDED(newfstatat, AT_FDCWD, name, status, AT_SYMLINK_NOFOLLOW); }
EXPORT int statx(int folder, const char *name, int flags, unsigned mask, struct statx *status) { return GUARDED(statx, folder, name, flags, mask, status); }
/* What is built against a glibc before 2.33 calls these. */
EXPORT int __fxstatat(int version, int folder, const char *name, struct stat *status, int flags) { return GUARDED(newfstatat, folder, name, status, flags); }
EXPORT int __xstat(int version, const char *name, struct stat *status) { return GUARDED(newfstatat, AT_FDCWD, name, status); }
EXPORT int __lxstat(int version, const char *name, struct stat *status) { return GUARDED(newfstatat, AT_FDCWD, name, status, AT_SYMLINK_NOFOLLOW); }

EXPORT int access(const char *name, int mode) { return GUARDED(faccessat, AT_FDCWD, name, mode); }
EXPORT ssize_t readlinkat(int folder, const char *name, char *text, size_t room) { return GUARDED(readlinkat, folder, name, text, room); }
EXPORT ssize_t readlink(const char *name, char *text, size_t room) { return GUARDED(readlinkat, AT_FDCWD, name, text, room); }

EXPORT int faccessat(int folder, const char *name, int mode, int flags) {
  return IN_VIEW(folder, name, !(flags & AT_SYMLINK_NOFOLLOW), -1, REAL(faccessat)(folder, there, mode, flags));
}

#define BY_THE_KERNEL(call, follows, ...) IN_VIEW(AT_FDCWD, name, follows, -1, with_errno(KERNEL(call, there, __VA_ARGS__)))
EXPORT int chdir(const char *name) { return BY_THE_KERNEL(chdir, 1, 0); }
EXPORT ssize_t listxattr(const char *name, char *keys, size_t room) { return BY_THE_KERNEL(listxattr, 1, keys, room); }
EXPORT ssize_t llistxattr(const char *name, char *keys, size_t room) { return BY_THE_KERNEL(llistxattr, 0, keys, room); }
EXPORT ssize_t getxattr(const char *name, const char *key, void *value, size_t room) { return BY_THE_KERNEL(getxattr, 1, key, value, room); }
EXPORT ssize_t lgetxattr(const char *name, const char *key, void *value, size_t room) { return BY_THE_KERNEL(lgetxattr, 0, key, value, room); }
EXPORT int setxattr(const char *name, const char *key, const void *value, size_t size, int flags) { return BY_THE_KERNEL(setxattr, 1, key, value, size, flags); }
EXPORT int lsetxattr(const char *name, const char *key, const void *value, size_t size, int flags) { return BY_THE_KERNEL(lsetxattr, 0, key, value, size, flags); }

EXPORT int eaccess(const char *name, int mode) { return IN_VIEW(AT_FDCWD, name, 1, -1, REAL(eaccess)(there, mode)); }
EXPORT int statvfs(const char *name, struct statvfs *status) { return IN_VIEW(AT_FDCWD, name, 1, -1, REAL(statvfs)(there, status)); }
EXPORT DIR *opendir(const char *name) { return IN_VIEW(AT_FDCWD, name, 1, NULL, REAL(opendir)(there)); }

EXPORT char *realpath(const char *name, char *found) {
  return IN_VIEW(AT_FDCWD, name, AS_THE_JOB_NAMES_IT, NULL, there == name ? REAL(realpath)(name, found) : found ? strcpy(found, there) : strdup(there));
}

EXPORT struct dirent *readdir(DIR *folder) {
  struct dirent *entry;
  while ((entry = REAL(readdir)(folder)) && may_be_diverted(entry->d_name, strlen(entry->d_name))) {
    struct stat status;
    long result = guarded(SYS_newfstatat, LONGS(dirfd(folder), entry->d_name, &status, AT_SYMLINK_NOFOLLOW, 0, 0));
    if (!result) entry->d_type = IFTODT(status.st_mode);
    if (result != -ENOENT) break;
  }
  return entry;
}

/* A name with no slash is one to be searched for. */
__attribute__((noinline)) int is_diverted(const char *name) {
  struct located located = locate(AT_FDCWD, name && strchr(name, '/') ? name : NULL, 1);
  release(located);
  return located.path && located.path != name;
}

static __attribute__((noinline)) void *load_private_copy(const char *name, int flags) {
  return IN_VIEW(AT_FDCWD, name, 1, NULL, REAL(dlopen)(there, flags));
}

/* The real one searches the RUNPATH of whoever it returns to, so this has to end in a jump. */
EXPORT void *dlopen(const char *name, int flags) { return (is_diverted(name) ? load_private_copy : REAL(dlopen))(name, flags); }

ALSO_AS(fstatat64, fstatat);
ALSO_AS(stat64, stat);
ALSO_AS(lstat64, lstat);
ALSO_AS(__fxstatat64, __fxstatat);
ALSO_AS(__xstat64, __xstat);
ALSO_AS(__lxstat64, __lxstat);
ALSO_AS(euidaccess, eaccess);
ALSO_AS(statvfs64, statvfs);
ALSO_AS(readdir64, readdir);
