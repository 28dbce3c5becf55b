/* What the parts of the network interposer share. It is preloaded into the job, and watcher.py is its other end.
 *
 * It names no version of any symbol, so that one build loads on any host, whatever its glibc.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define REAL(name) ({ static __typeof__(name) *found; found ? found : (found = dlsym(RTLD_NEXT, #name)); })
#define MOST_POLLED 256

/* processes.py has the same kinds and fields. The first five go to the agent, and the rest come from it. */
enum { REGISTER, LISTENING, CONNECTING, ACCEPTED, QUEUE_PAIR, LEND, DELAY, BREAK };

struct message {
  int32_t kind, serial;
  int64_t values[5];
  char device[64];
  unsigned char address[32];
};

/* agent_link.c. The lock guards all of the interposer's state. */
extern pthread_mutex_t lock;
void tell_agent(int half, struct message *message, int fd);
void wake_thread(void);
int thread_is_ours(void);

/* sockets.c */
int is_tcp(int fd);

/* children.c. The agent's socket for one half of the interposer, or null if that half is off. */
enum { SOCKETS, VERBS };
const char *agent_for(int half);

/* delays.c. Call it before another process or program can use this one's sockets. */
void send_what_is_queued(void);

/* delays.c and verbs.c. Call these with the lock held. */
void set_delay(struct message *message);
int64_t send_what_is_due(struct pollfd *full, int *count);
void forget_delays(void);
int break_queue_pair(int64_t handle);
void forget_queue_pairs(void);
