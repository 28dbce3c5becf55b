/* Keeps the interposer in the programs that a process starts, even with an environment of their own.
 *
 * These calls may follow a vfork, so they allocate nothing, and the real ones are found beforehand.
 */
#include "interposer.h"
#include <alloca.h>
#include <spawn.h>

#define PRELOAD "LD_PRELOAD="
#define SETTING(name) {name, name "=", sizeof name}

/* Each as `NAME=value`, as it was first seen. */
static struct { const char *name; char entry[160]; size_t start; } settings[] = {SETTING("TRAINQUAKE_SOCKETS"), SETTING("TRAINQUAKE_VERBS")};
static const char *library;
static __typeof__(execve) *real_execve, *real_execvpe;

const char *agent_for(int half) {
  /* A rank that is forked from a warm parent gets its variables after the library was loaded. */
  char *kept = settings[half].entry + settings[half].start;
  const char *value = getenv(settings[half].name);
  if (value && !*kept) strncpy(kept, value, sizeof settings[half].entry - settings[half].start - 1);
  return value ? value : *kept ? kept : NULL;
}

__attribute__((constructor)) static void remember(void) {
  Dl_info own;
  if (dladdr(&library, &own)) library = own.dli_fname;
  real_execve = REAL(execve), real_execvpe = REAL(execvpe);
  agent_for(SOCKETS), agent_for(VERBS);
}

static size_t count(char *const *env) {
  size_t found = 0;
  while (env && env[found]) found++;
  return found;
}

static const char *preloaded(char *const *env) {
  const char *value = "";
  for (; env && *env; env++)
    if (!strncmp(*env, PRELOAD, strlen(PRELOAD))) value = *env + strlen(PRELOAD);
  return value;
}

static char *const *restore(char *const *env, char **copy, char *preload) {
  send_what_is_queued();
  if (!library || !(agent_for(SOCKETS) || agent_for(VERBS))) return env;
  const char *given = preloaded(env);
  char **end = copy, *rest = stpcpy(stpcpy(preload, PRELOAD), given);
  if (!strstr(given, strrchr(library, '/'))) strcpy(stpcpy(rest, *given ? ":" : ""), library);
  *end++ = preload;
  for (int half = SOCKETS; half <= VERBS; half++)
    if (agent_for(half)) *end++ = settings[half].entry;
  for (char **ours = end; env && *env; env++) {
    int is_ours = 0;
    for (char **each = copy; each < ours; each++) is_ours |= !strncmp(*each, *env, strcspn(*each, "=") + 1);
    if (!is_ours) *end++ = *env;
  }
  *end = NULL;
  return copy;
}

#define RESTORED(env)                                                                              \
  ({                                                                                               \
    char **copy = alloca((count(env) + 4) * sizeof *copy);                                         \
    restore(env, copy, alloca(sizeof PRELOAD + strlen(preloaded(env)) + 1 + strlen(library ?: ""))); \
  })

EXPORT int execve(const char *path, char *const argv[], char *const env[]) {
  return (real_execve ?: REAL(execve))(path, argv, RESTORED(env));
}

EXPORT int execv(const char *path, char *const argv[]) { return (real_execve ?: REAL(execve))(path, argv, RESTORED(environ)); }

EXPORT int execvpe(const char *file, char *const argv[], char *const env[]) {
  return (real_execvpe ?: REAL(execvpe))(file, argv, RESTORED(env));
}

EXPORT int execvp(const char *file, char *const argv[]) { return (real_execvpe ?: REAL(execvpe))(file, argv, RESTORED(environ)); }

#define SPAWN(name)                                                                                              \
  EXPORT int name(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,                       \
                  const posix_spawnattr_t *attributes, char *const argv[], char *const env[]) {                  \
    return REAL(name)(pid, path, actions, attributes, argv, RESTORED(env));                                      \
  }
SPAWN(posix_spawn)
SPAWN(posix_spawnp)
