/* What every library that is built from this folder shares.
 *
 * None names a version of any symbol, so that one build loads on any host, whatever its glibc. Their calls may come
 * from a signal handler, a small stack or the child of a fork. So they use no malloc and no large frame, and do their
 * own work by raw system calls, which no other library sees and at which no thread is cancelled.
 */
#include "../system/interposing.h"
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Puts errno back when the block is left. */
static inline void restore_errno(const int *saved) { errno = *saved; }
#define KEEP_ERRNO const int saved_errno __attribute__((cleanup(restore_errno), unused)) = errno

static inline void close_raw(int fd) { syscall(SYS_close, fd); }

/* Zeroed memory, or null. */
static inline void *map(size_t size) {
  void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? NULL : memory;
}

/* Zero if it has no such option. */
static inline int option_of(int fd, int level, int name) {
  KEEP_ERRNO;
  int value = 0;
  socklen_t size = sizeof value;
  getsockopt(fd, level, name, &value, &size);
  return value;
}

/* Zero for what is no socket. */
static inline int64_t socket_inode(int fd) {
  KEEP_ERRNO;
  struct stat status;
  return !syscall(SYS_fstat, fd, &status) && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

static inline int is_tcp(int fd) { return option_of(fd, SOL_SOCKET, SO_PROTOCOL) == 6 && option_of(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM; }

static inline int is_blocking(int fd) { return !(syscall(SYS_fcntl, fd, F_GETFL) & O_NONBLOCK); }

/* Each library defines these two for children.c. The first is null after its last name. */
#define MOST_VARIABLES 2
extern const char *const variables[MOST_VARIABLES];
void before_another_program(void);

/* children.c. The value that one of those variables first had, or null. */
const char *setting(int variable);
