/* Puts the probe back on PYTHONPATH as Python starts, in case a wrapper script has replaced that variable.
 *
 * The probe is in the folder that this library is in.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* Only Python has this. A shell has a setenv of its own, which cannot be called so early. */
extern int Py_IsInitialized(void) __attribute__((weak));

__attribute__((constructor)) static void restore(void) {
  Dl_info own;
  if (!Py_IsInitialized || !getenv("TRAINQUAKE_ATTEMPT") || !dladdr(restore, &own)) return;
  const char *given = getenv("PYTHONPATH") ?: "";
  size_t length = strrchr(own.dli_fname, '/') - own.dli_fname;
  if (!strncmp(given, own.dli_fname, length) && (given[length] == ':' || !given[length])) return;
  char path[length + strlen(given) + 2];
  memcpy(path, own.dli_fname, length);
  /* An empty entry would stand for the working folder. */
  strcpy(stpcpy(path + length, *given ? ":" : ""), given);
  setenv("PYTHONPATH", path, 1);
}
