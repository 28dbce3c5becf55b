/* Latency. What the job sends on a delayed socket is queued, and the interposer's thread sends it when it is due.
 * So a send returns at once, as it does on a slow network. With no delay in force, each call costs one test.
 */
#include "interposer.h"
#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>

#define WINDOW (4 << 20) /* bytes in flight: Linux's largest send buffer, by default */
#define NOT_DELAYED -2
#define DATA -1
#define IDLE (!__atomic_load_n(&queues, __ATOMIC_RELAXED))

struct chunk {
  struct chunk *next;
  int64_t queued, due;
  int shutdown; /* DATA, or else the argument of a shutdown that has to follow the data */
  size_t size, sent;
  char data[];
};

struct queue {
  struct queue *next;
  int64_t inode, delay, jitter;
  int64_t sends, waited; /* since the agent last asked */
  int fd;                /* a copy, held while there are chunks, since the job may close its own */
  size_t bytes;
  struct chunk *first, *last;
};

static struct queue *queues;
static unsigned dice;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static struct queue *find(int64_t inode) {
  struct queue *queue = queues;
  while (queue && queue->inode != inode) queue = queue->next;
  return queue;
}

/* Zero for all but TCP, so that a signal handler's write to a pipe never waits for the lock. */
static int64_t inode_of(int fd) {
  struct stat status;
  return is_tcp(fd) && !syscall(SYS_fstat, fd, &status) ? status.st_ino : 0;
}

void set_delay(struct message *message) {
  struct queue *queue = find(message->values[0]);
  if (!queue && message->values[1] && (queue = calloc(1, sizeof *queue))) {
    *queue = (struct queue){.next = queues, .inode = message->values[0]};
    __atomic_store_n(&queues, queue, __ATOMIC_RELAXED);
  }
  struct queue none = {0};
  if (!queue) queue = &none;
  queue->delay = message->values[1], queue->jitter = message->values[2];
  message->values[0] = queue->sends, message->values[1] = queue->waited;
  queue->sends = queue->waited = 0;
}

/* Returns whether the kernel has taken all of it. What a broken connection refuses is lost, as it would be. */
static int deliver(struct queue *queue, struct chunk *chunk) {
  if (chunk->shutdown != DATA) return syscall(SYS_shutdown, queue->fd, chunk->shutdown), 1;
  long sent = syscall(SYS_sendto, queue->fd, chunk->data + chunk->sent, chunk->size - chunk->sent,
                      MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
  return sent < 0 ? errno != EAGAIN : (chunk->sent += sent) == chunk->size;
}

/* Lists the sockets that are full. Returns the nanoseconds until more is due, or -1 if nothing is. */
int64_t send_what_is_due(struct pollfd *full, int *count) {
  int64_t wait = -1;
  for (struct queue **link = &queues, *queue; (queue = *link);) {
    struct chunk *chunk;
    int64_t time = now();
    while ((chunk = queue->first) && chunk->due <= time && deliver(queue, chunk)) {
      queue->sends++, queue->waited += time - chunk->queued, queue->bytes -= chunk->size;
      if (!(queue->first = chunk->next)) close(queue->fd);
      free(chunk);
    }
    if (chunk && chunk->due <= time && *count < MOST_POLLED) {
      full[(*count)++] = (struct pollfd){queue->fd, POLLOUT};
    } else if (chunk) {
      int64_t left = chunk->due > time ? chunk->due - time : 1000000;
      if (wait < 0 || left < wait) wait = left;
    }
    if (chunk || queue->delay) {
      link = &queue->next;
    } else {
      __atomic_store_n(link, queue->next, __ATOMIC_RELAXED);
      free(queue);
    }
  }
  return wait;
}

void forget_delays(void) {
  for (struct queue *queue = queues; queue; queue = queue->next)
    if (queue->first) close(queue->fd);
  queues = NULL;
}

/* Chunks leave in order, whatever their jitter. Null if there is no memory or descriptor for one. */
static struct chunk *append(struct queue *queue, int fd, size_t size, int shutdown) {
  struct chunk *chunk = malloc(sizeof *chunk + size);
  if (!chunk || (!queue->first && (queue->fd = fcntl(fd, F_DUPFD_CLOEXEC, 3)) < 0)) return free(chunk), NULL;
  int64_t time = now(), jitter = queue->jitter * (2.0 * rand_r(&dice) / RAND_MAX - 1);
  *chunk = (struct chunk){NULL, time, time + queue->delay + jitter, shutdown, size};
  *(queue->first ? &queue->last->next : &queue->first) = chunk;
  queue->last = chunk, queue->bytes += size;
  wake_thread();
  return chunk;
}

static void gather(char *into, const struct iovec *parts, size_t skipped, size_t size) {
  for (; size; parts++) {
    size_t skip = skipped < parts->iov_len ? skipped : parts->iov_len;
    size_t length = parts->iov_len - skip < size ? parts->iov_len - skip : size;
    memcpy(into, (char *)parts->iov_base + skip, length);
    into += length, size -= length, skipped -= skip;
  }
}

/* Stands in for a send: returns its result, or NOT_DELAYED if the real call is to be made. */
static ssize_t delay(int fd, const struct iovec *parts, size_t count, int flags) {
  int64_t inode = inode_of(fd);
  size_t total = 0, taken = 0;
  for (size_t part = 0; inode && part < count; part++) total += parts[part].iov_len;
  if (!total) return NOT_DELAYED;
  int blocks = !(flags & MSG_DONTWAIT) && !(fcntl(fd, F_GETFL) & O_NONBLOCK);
  for (;;) {
    /* Only a socket that is really full may say so: the kernel then wakes the job's epoll when it has room. */
    struct pollfd state = {fd, POLLOUT};
    poll(&state, 1, 0);
    pthread_mutex_lock(&lock);
    struct queue *queue = find(inode);
    int is_delayed = queue && !(state.revents & (POLLERR | POLLHUP)), no_memory = 0;
    if (is_delayed && state.revents & POLLOUT && queue->bytes < WINDOW) {
      size_t room = WINDOW - queue->bytes, size = total - taken < room ? total - taken : room;
      struct chunk *chunk = append(queue, fd, size, DATA);
      if (chunk) gather(chunk->data, parts, taken, size), taken += size;
      no_memory = !chunk;
    }
    pthread_mutex_unlock(&lock);
    if (taken == total || (taken && (!blocks || no_memory))) return taken;
    if (no_memory) return errno = ENOBUFS, -1;
    if (!is_delayed && !taken) return NOT_DELAYED;
    if (!is_delayed) {
      /* The delay has ended in the middle of a call that has to send everything. */
      char *rest = malloc(total - taken);
      if (rest) gather(rest, parts, taken, total - taken);
      long sent = rest ? syscall(SYS_sendto, fd, rest, total - taken, flags, NULL, 0) : 0;
      free(rest);
      return taken + (sent > 0 ? sent : 0);
    }
    if (!blocks && !(state.revents & POLLOUT)) return errno = EAGAIN, -1;
    usleep(500);
  }
}

/* Waits until what is queued on that socket has left, or with no inode on all. A peer may have stopped reading. */
static void drain(int64_t inode, int64_t patience) {
  int64_t began = now();
  for (int waiting = 1; waiting; usleep(500 * waiting)) {
    waiting = 0;
    pthread_mutex_lock(&lock);
    for (struct queue *queue = queues; queue; queue = queue->next) {
      struct chunk *first = queue->first;
      waiting |= first && (!inode || queue->inode == inode) && first->queued <= began && now() - first->due < patience;
    }
    pthread_mutex_unlock(&lock);
  }
}

void send_what_is_queued(void) {
  if (!IDLE) drain(0, 1000000000);
}

#define DELAY_OR(real_call, parts, count, flags)                             \
  ssize_t result = IDLE ? NOT_DELAYED : delay(fd, parts, count, flags);      \
  return result == NOT_DELAYED ? real_call : result
#define ONE_PART &((struct iovec){(void *)data, size})

EXPORT ssize_t write(int fd, const void *data, size_t size) { DELAY_OR(REAL(write)(fd, data, size), ONE_PART, 1, 0); }

EXPORT ssize_t writev(int fd, const struct iovec *parts, int count) {
  DELAY_OR(REAL(writev)(fd, parts, count), parts, count, 0);
}

EXPORT ssize_t send(int fd, const void *data, size_t size, int flags) {
  DELAY_OR(REAL(send)(fd, data, size, flags), ONE_PART, 1, flags);
}

EXPORT ssize_t sendto(int fd, const void *data, size_t size, int flags, __CONST_SOCKADDR_ARG to, socklen_t length) {
  DELAY_OR(REAL(sendto)(fd, data, size, flags, to, length), ONE_PART, 1, flags);
}

EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
  DELAY_OR(REAL(sendmsg)(fd, message, flags), message->msg_iov, message->msg_iovlen, flags);
}

/* What the kernel copies is not delayed, but must not overtake what is. */
static int in_turn(int fd) {
  int64_t inode = IDLE ? 0 : inode_of(fd);
  if (inode) drain(inode, INT64_MAX);
  return fd;
}

EXPORT ssize_t sendfile(int fd, int from, off_t *offset, size_t size) { return REAL(sendfile)(in_turn(fd), from, offset, size); }

EXPORT ssize_t sendfile64(int fd, int from, off64_t *offset, size_t size) {
  return REAL(sendfile64)(in_turn(fd), from, offset, size);
}

EXPORT ssize_t splice(int from, off64_t *its_offset, int fd, off64_t *offset, size_t size, unsigned flags) {
  return REAL(splice)(from, its_offset, in_turn(fd), offset, size, flags);
}

EXPORT int shutdown(int fd, int how) {
  int64_t inode = IDLE || how == SHUT_RD ? 0 : inode_of(fd);
  if (!inode) return REAL(shutdown)(fd, how);
  pthread_mutex_lock(&lock);
  struct queue *queue = find(inode);
  int is_queued = queue && queue->first && append(queue, fd, 0, how);
  pthread_mutex_unlock(&lock);
  return is_queued ? 0 : REAL(shutdown)(fd, how);
}

/* What a process has sent arrives even if it exits. */
__attribute__((destructor)) static void before_exit(void) {
  if (thread_is_ours()) send_what_is_queued();
}

EXPORT void _exit(int status) {
  before_exit();
  for (;;) syscall(SYS_exit_group, status);
}
