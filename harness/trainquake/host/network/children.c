/* Keeps a library in the programs that a process starts, even with an environment of their own.
 *
 * These calls may follow a vfork, so they take no lock and use no malloc.
 */
#include "preload.h"
#include <spawn.h>

#define PRELOAD "LD_PRELOAD="

/* Each as `NAME=value`, as it was first seen. */
static char entries[MOST_VARIABLES][256];
static const char *_Atomic values[MOST_VARIABLES];
static const char *library;

/* A process may get a variable after the library was loaded, as a rank from a warm parent does.
 * Once it is known, the environment is left alone, since another thread may be changing it.
 */
const char *setting(int variable) {
  const char *name = variables[variable], *value;
  if (values[variable] || !name || !(value = getenv(name))) return values[variable];
  size_t start = strlen(name) + 1, length = strlen(value);
  if (start + length >= sizeof *entries) return NULL;
  memcpy(entries[variable], name, start - 1);
  entries[variable][start - 1] = '=';
  return values[variable] = memcpy(entries[variable] + start, value, length);
}

__attribute__((constructor)) static void remember(void) {
  Dl_info own;
  if (dladdr(&library, &own)) library = own.dli_fname;
  for (int variable = 0; variable < MOST_VARIABLES; variable++) setting(variable);
}

/* The last entry of that variable, whose name is the start of `entry`. */
static const char *find(char *const *env, const char *entry) {
  const char *found = NULL;
  size_t length = strcspn(entry, "=") + 1;
  for (; env && *env; env++)
    if (!strncmp(*env, entry, length)) found = *env;
  return found;
}

/* Room for a copy of an environment. A large one is mapped, since the caller's stack may be small. */
struct room { void *mapped; size_t size; char *small[128]; };

static void release(struct room *room) {
  KEEP_ERRNO;
  if (room->mapped) munmap(room->mapped, room->size);
}

/* `env` itself, if it lacks nothing. */
static char *const *restore(char *const *env, struct room *room) {
  KEEP_ERRNO;
  before_another_program();
  if (!library) return env;
  const char *missing[MOST_VARIABLES], *preload = find(env, PRELOAD) ?: PRELOAD;
  size_t added = 0, count = 0, is_on = !variables[0];
  for (int variable = 0; variable < MOST_VARIABLES; variable++) {
    if (!setting(variable)) continue;
    is_on = 1;
    if (!find(env, entries[variable])) missing[added++] = entries[variable];
  }
  int is_preloaded = strstr(preload, strrchr(library, '/') ?: library) != NULL;
  if (!is_on || (is_preloaded && !added)) return env;

  while (env && env[count]) count++;
  size_t slots = count + added + 2;
  room->size = slots * sizeof(char *) + strlen(preload) + strlen(library) + 2;
  char **copy = room->size <= sizeof room->small ? room->small : (room->mapped = map(room->size)), **end = copy;
  if (!copy) return env;
  char *rest = stpcpy(*end++ = (char *)(copy + slots), preload);
  if (!is_preloaded) strcpy(stpcpy(rest, preload[strlen(PRELOAD)] ? ":" : ""), library);
  while (added) *end++ = (char *)missing[--added];
  for (; env && *env; env++)
    if (strncmp(*env, PRELOAD, strlen(PRELOAD))) *end++ = *env;
  *end = NULL;
  return copy;
}

#define STARTS_A_PROGRAM(name, parameters, ...)                \
  INTERPOSES(name)                                             \
  EXPORT EXECS int name parameters {                           \
    struct room room __attribute__((cleanup(release))) = {0};  \
    return REAL(name)(__VA_ARGS__, restore(env, &room));       \
  }
#define SPAWNS(name)                                                                                   \
  STARTS_A_PROGRAM(name,                                                                               \
                   (pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,           \
                    const posix_spawnattr_t *attributes, char *const argv[], char *const env[]),       \
                   pid, path, actions, attributes, argv)

STARTS_A_PROGRAM(execve, (const char *path, char *const argv[], char *const env[]), path, argv)
STARTS_A_PROGRAM(execvpe, (const char *file, char *const argv[], char *const env[]), file, argv)
STARTS_A_PROGRAM(fexecve, (int fd, char *const argv[], char *const env[]), fd, argv)
SPAWNS(posix_spawn)
SPAWNS(posix_spawnp)

/* By the first library's, so that each of those that are preloaded has its turn. */
EXPORT int execv(const char *path, char *const argv[]) { return execve(path, argv, environ); }

EXPORT int execvp(const char *file, char *const argv[]) { return execvpe(file, argv, environ); }
