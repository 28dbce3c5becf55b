/* How a preloaded library stands in front of a function of the C library. */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>

#define EXPORT __attribute__((visibility("default")))
/* After a vfork, ASan's marks on the frame of an exec would stay on the parent's stack. */
#define EXECS __attribute__((no_sanitize_address))

/* The call that this library stands in front of. It is found at load: dlsym takes the loader's lock, and clears dlerror. */
#define REAL(name) next_##name()
#define INTERPOSES(name)                                     \
  static __typeof__(name) *next_##name(void) {               \
    static __typeof__(name) *_Atomic found;                  \
    if (!found) found = dlsym(RTLD_NEXT, #name);             \
    return found;                                            \
  }                                                          \
  __attribute__((constructor)) static void find_##name(void) { next_##name(); }
