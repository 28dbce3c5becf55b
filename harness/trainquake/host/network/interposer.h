/* What the parts of the network interposer share. It is preloaded into the job, and watcher.py is its other end. */
#include "preload.h"
#include <pthread.h>
#include <signal.h>

#define MOST_POLLED 256

/* processes.py has the same kinds and fields. The first five go to the agent, and the rest come from it. */
enum { REGISTER, LISTENING, CONNECTING, ACCEPTED, QUEUE_PAIR, LEND, DELAY, BREAK };

struct message {
  int32_t kind, serial;
  int64_t values[5];
  char device[64];
  unsigned char address[32];
};

/* The interposer's halves. The setting of each is the agent's socket, or null if that half is off. */
enum { SOCKETS, VERBS };

/* A socket of the interposer's own. The job may close any descriptor, and give its number to a file. */
struct held { int fd; int64_t inode; };

/* agent_link.c */
struct held hold_copy(int fd);
int is_held(struct held held);
void let_go(struct held *held);
void see_to_link(const char *path);
void tell_agent(int half, struct message *message, int fd);
int wake_thread(void);
int thread_is_ours(void);

/* agent_link.c. The lock guards the delays and the queue pairs, and is never held across a call that can wait.
 * Signals are blocked meanwhile, since a handler may send. It can be taken only if `thread_is_ours`.
 */
void lock(void);
void unlock(void);

/* delays.c and verbs.c */
void set_delay(struct message *message);
int64_t send_what_is_due(struct pollfd *full, int *count);
void send_what_is_queued(void);
int break_queue_pair(int64_t handle);

/* delays.c and verbs.c. Call these with the lock held, or in a new process. */
void forget_delays(void);
void forget_queue_pairs(void);
