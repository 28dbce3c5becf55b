/* Keeps the library in the programs that a process starts, and starts the private copy of a program.
 *
 * These calls may follow a vfork, so they allocate nothing, and the real ones are found beforehand.
 */
#include "interposer.h"
#include <alloca.h>
#include <spawn.h>

INTERPOSES(execve)
INTERPOSES(execvpe)
INTERPOSES(posix_spawn_file_actions_addopen)
INTERPOSES(posix_spawn)
INTERPOSES(posix_spawnp)

#define PRELOAD "LD_PRELOAD="

static const char *library;

__attribute__((constructor)) static void remember(void) {
  Dl_info own;
  if (dladdr(&library, &own)) library = own.dli_fname;
}

static size_t count(char *const *env) {
  size_t found = 0;
  while (env && env[found]) found++;
  return found;
}

static const char *value_of(const char *start, char *const *env) {
  for (; env && *env; env++)
    if (!strncmp(*env, start, strlen(start))) return *env + strlen(start);
  return NULL;
}

/* An environment that was made from nothing is left so, unless only this library keeps older files safe. */
static char *const *restore(char *const *env, char **copy, char *preload) {
  const struct guard *guard = the_guard();
  const char *given = value_of(PRELOAD, env) ?: "", *address = value_of(VARIABLE "=", env);
  if (!guard->table || !library || (!address && guard->kernel_holds_calls)) return env;
  int is_there = strstr(given, strrchr(library, '/')) != NULL;
  if (is_there && address) return env;
  char **end = copy, *rest = stpcpy(stpcpy(preload, PRELOAD), given);
  if (!is_there) strcpy(stpcpy(rest, *given ? ":" : ""), library);
  for (; env && *env; env++)
    if (strncmp(*env, PRELOAD, strlen(PRELOAD))) *end++ = *env;
  *end++ = preload;
  if (!address) *end++ = (char *)guard->variable;
  *end = NULL;
  return copy;
}

#define RESTORED(env)                                                                                        \
  restore(env, alloca((count(env) + 3) * sizeof(char *)),                                                    \
          alloca(sizeof PRELOAD + strlen(value_of(PRELOAD, env) ?: "") + 1 + strlen(library ?: "")))

/* After a vfork, the memory that `locate` takes would stay with the parent, so it is taken only if need be. */
#define STARTED(path, call) (is_diverted(path) ? IN_VIEW(AT_FDCWD, path, 1, -1, call) : ({ const char *there = path; call; }))

static EXECS int replace_by(const char *path, char *const argv[], char *const env[]) {
  char *const *whole = RESTORED(env);
  return STARTED(path, REAL(execve)(there, argv, whole));
}

static EXECS int search_for(const char *file, char *const argv[], char *const env[]) {
  char *const *whole = RESTORED(env);
  return STARTED(file, REAL(execvpe)(there, argv, whole));
}

EXPORT int execve(const char *path, char *const argv[], char *const env[]) { return replace_by(path, argv, env); }
EXPORT int execv(const char *path, char *const argv[]) { return replace_by(path, argv, environ); }
EXPORT int execvpe(const char *file, char *const argv[], char *const env[]) { return search_for(file, argv, env); }
EXPORT int execvp(const char *file, char *const argv[]) { return search_for(file, argv, environ); }

#define SPAWN(name)                                                                             \
  EXPORT int name(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,      \
                  const posix_spawnattr_t *attributes, char *const argv[], char *const env[]) { \
    char *const *whole = RESTORED(env);                                                         \
    int result = STARTED(path, REAL(name)(pid, there, actions, attributes, argv, whole));       \
    return result < 0 ? errno : result;                                                         \
  }
SPAWN(posix_spawn)
SPAWN(posix_spawnp)

/* The child opens that file unseen, so it is created or copied now, and the child is told where it is. */
EXPORT int posix_spawn_file_actions_addopen(posix_spawn_file_actions_t *actions, int descriptor, const char *name, int flags, mode_t mode) {
  const struct guard *guard = the_guard();
  if (guard->table && !guard->kernel_holds_calls && !only_reads(flags)) {
    long opened = guarded(SYS_openat, LONGS(AT_FDCWD, name, flags | O_NONBLOCK | O_CLOEXEC, mode, 0, 0));
    if (opened >= 0) KERNEL(close, opened), flags &= ~O_EXCL;
    else if (opened == -EPERM) return EPERM;
  }
  return IN_VIEW(AT_FDCWD, name, 1, errno, REAL(posix_spawn_file_actions_addopen)(actions, descriptor, there, flags, mode));
}
