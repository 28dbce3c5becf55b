/* Latency. What the job sends on a delayed socket is queued, and the interposer's thread sends it when it is due.
 * So a send returns at once, as it does on a slow network. With no delay in force, each call costs one test.
 */
#include "interposer.h"
#include <limits.h>
#include <sys/sendfile.h>
#include <sys/uio.h>
#include <time.h>

#define WINDOW (4 << 20) /* bytes in flight: Linux's largest send buffer, by default */
#define BLOCK (64 << 10)
#define PATIENCE 1000000000LL /* nanoseconds, for a peer that has stopped reading */
#define NOT_DELAYED -2
#define DATA -1
#define IDLE (!__atomic_load_n(&queues, __ATOMIC_RELAXED))

INTERPOSES(write) INTERPOSES(writev) INTERPOSES(send) INTERPOSES(sendto) INTERPOSES(sendmsg)
INTERPOSES(sendfile) INTERPOSES(sendfile64) INTERPOSES(splice) INTERPOSES(shutdown) INTERPOSES(_exit)

/* Chunks lie one after another in mapped blocks. A block goes with its last chunk. */
struct chunk {
  struct chunk *next;
  char *block, *block_end;
  int64_t queued, due;
  int shutdown; /* DATA, or else the argument of a shutdown that has to follow the data */
  size_t size, sent;
  char data[];
};

struct queue {
  struct queue *next;
  int64_t inode, delay, jitter;
  int64_t sends, waited; /* since the agent last asked */
  struct held copy;      /* held while there are chunks, since the job may close its own */
  size_t bytes;
  struct chunk *first, *last;
};

static struct queue *queues;
static unsigned dice;
/* When the oldest chunk that is worth waiting for was queued, and when it is due. Zero if there is none. */
static _Atomic int64_t oldest_queued, oldest_due;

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

/* Zero for all but TCP. */
static int64_t inode_of(int fd) { return thread_is_ours() && is_tcp(fd) ? socket_inode(fd) : 0; }

void set_delay(struct message *message) {
  lock();
  struct queue *queue = find(message->values[0]);
  if (!queue && message->values[1] && (queue = map(sizeof *queue))) {
    *queue = (struct queue){.next = queues, .inode = message->values[0]};
    __atomic_store_n(&queues, queue, __ATOMIC_RELEASE);
  }
  struct queue none = {0};
  if (!queue) queue = &none;
  queue->delay = message->values[1], queue->jitter = message->values[2];
  message->values[0] = queue->sends, message->values[1] = queue->waited;
  queue->sends = queue->waited = 0;
  unlock();
}

static void remove_first(struct queue *queue) {
  struct chunk *chunk = queue->first;
  queue->bytes -= chunk->size;
  if (!(queue->first = chunk->next)) let_go(&queue->copy);
  if (!chunk->next || chunk->next->block != chunk->block) munmap(chunk->block, chunk->block_end - chunk->block);
}

/* Returns whether the kernel has taken all of it. What a broken connection refuses is lost, as it would be. */
static int deliver(struct queue *queue, struct chunk *chunk) {
  if (!is_held(queue->copy)) return 1;
  if (chunk->shutdown != DATA) return syscall(SYS_shutdown, queue->copy.fd, chunk->shutdown), 1;
  long sent = syscall(SYS_sendto, queue->copy.fd, chunk->data + chunk->sent, chunk->size - chunk->sent,
                      MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
  return sent < 0 ? errno != EAGAIN : (chunk->sent += sent) == chunk->size;
}

/* Lists the sockets that are full. Returns the nanoseconds until more is due, or -1 if nothing is. */
int64_t send_what_is_due(struct pollfd *full, int *count) {
  int64_t wait = -1, queued = 0, due = 0;
  lock();
  for (struct queue **link = &queues, *queue; (queue = *link);) {
    struct chunk *chunk;
    int64_t time = now();
    while ((chunk = queue->first) && chunk->due <= time && deliver(queue, chunk)) {
      queue->sends++, queue->waited += time - chunk->queued;
      remove_first(queue);
    }
    int is_awaited = chunk && time - chunk->due < PATIENCE;
    if (is_awaited && (!queued || chunk->queued < queued)) queued = chunk->queued, due = chunk->due;
    if (is_awaited && (wait < 0 || wait > PATIENCE / 10)) wait = PATIENCE / 10;
    if (chunk && chunk->due <= time && *count < MOST_POLLED) {
      full[(*count)++] = (struct pollfd){queue->copy.fd, POLLOUT};
    } else if (chunk) {
      int64_t left = chunk->due > time ? chunk->due - time : 1000000;
      if (wait < 0 || left < wait) wait = left;
    }
    if (chunk || queue->delay) {
      link = &queue->next;
    } else {
      __atomic_store_n(link, queue->next, __ATOMIC_RELAXED);
      munmap(queue, sizeof *queue);
    }
  }
  oldest_due = due;
  oldest_queued = queued;
  unlock();
  return wait;
}

/* It touches no chunk, since the child of a fork has none. */
void forget_delays(void) {
  for (struct queue *queue = queues; queue; queue = queue->next) let_go(&queue->copy);
  queues = NULL, oldest_queued = 0;
}

static struct chunk *place_after(struct chunk *last, size_t size) {
  struct chunk *chunk = last ? (struct chunk *)(last->data + (last->size + 7) / 8 * 8) : NULL;
  if (chunk && last->block_end - (char *)chunk >= (ssize_t)(sizeof *chunk + size))
    return chunk->block = last->block, chunk->block_end = last->block_end, chunk;
  size_t length = (sizeof *chunk + size + BLOCK - 1) / BLOCK * BLOCK;
  if (!(chunk = map(length))) return NULL;
  madvise(chunk, length, MADV_DONTFORK);
  return chunk->block = (char *)chunk, chunk->block_end = chunk->block + length, chunk;
}

/* Chunks leave in order, whatever their jitter. Null if there is no memory or descriptor for one. */
static struct chunk *append(struct queue *queue, int fd, size_t size, int shutdown) {
  if (!queue->first && !is_held(queue->copy = hold_copy(fd))) return NULL;
  struct chunk *chunk = place_after(queue->first ? queue->last : NULL, size);
  if (!chunk && !queue->first) let_go(&queue->copy);
  if (!chunk) return NULL;
  int64_t time = now(), jitter = queue->jitter * (2.0 * rand_r(&dice) / RAND_MAX - 1);
  chunk->queued = time, chunk->due = time + queue->delay + jitter, chunk->shutdown = shutdown, chunk->size = size;
  *(queue->first ? &queue->last->next : &queue->first) = chunk;
  queue->last = chunk, queue->bytes += size;
  if (!oldest_queued) {
    oldest_due = chunk->due;
    oldest_queued = time;
  }
  return chunk;
}

static void gather(char *into, const struct iovec *parts, size_t skipped, size_t size) {
  for (; size; parts++) {
    size_t skip = skipped < parts->iov_len ? skipped : parts->iov_len;
    size_t length = parts->iov_len - skip < size ? parts->iov_len - skip : size;
    if (length) memcpy(into, (char *)parts->iov_base + skip, length);
    into += length, size -= length, skipped -= skip;
  }
}

/* Returns whether a signal's handler ran meanwhile. */
static int nap(void) { return syscall(SYS_nanosleep, &(struct timespec){0, 500000}, NULL) != 0; }

/* It is not known which signal came, but a job whose handlers all restart calls need not be ready for EINTR. */
static int expects_interruption(void) {
  struct sigaction action;
  for (int number = 1; number < NSIG; number++) {
    int is_a_crash = number == SIGSEGV || number == SIGBUS || number == SIGFPE || number == SIGILL || number == SIGABRT;
    if (is_a_crash || sigaction(number, NULL, &action) || action.sa_flags & SA_RESTART) continue;
    if (action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) return 1;
  }
  return 0;
}

/* When a blocking send that begins now gives up. */
static int64_t deadline_of(int fd) {
  struct timeval limit = {0};
  getsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, &(socklen_t){sizeof limit});
  if (!(limit.tv_sec || limit.tv_usec) || limit.tv_sec > INT_MAX) return INT64_MAX;
  return now() + limit.tv_sec * 1000000000LL + limit.tv_usec * 1000LL;
}

/* For a delay that has ended in the middle of a call. Returns how much has been sent in all. */
static size_t send_the_rest(int fd, const struct iovec *parts, size_t count, size_t taken, int flags) {
  for (size_t start = 0; count; start += parts->iov_len, parts++, count--) {
    if (taken >= start + parts->iov_len) continue;
    size_t left = start + parts->iov_len - taken;
    long sent = syscall(SYS_sendto, fd, (char *)parts->iov_base + taken - start, left, flags | MSG_NOSIGNAL, NULL, 0);
    taken += sent > 0 ? sent : 0;
    if (sent != (long)left) break;
  }
  return taken;
}

/* Returns the bytes that it took, or minus an error, or zero if the socket is not delayed. */
static ssize_t enqueue(int fd, const struct iovec *parts, size_t count, int flags) {
  KEEP_ERRNO;
  int64_t inode = count <= IOV_MAX ? inode_of(fd) : 0;
  size_t total = 0, taken = 0;
  for (size_t part = 0; inode && part < count; part++) total += parts[part].iov_len;
  if (!total) return 0;
  int blocks = !(flags & MSG_DONTWAIT) && is_blocking(fd);
  for (int64_t deadline = blocks ? deadline_of(fd) : INT64_MAX;;) {
    if (!taken) pthread_testcancel();
    /* Only a socket that is really full may say so: the kernel then wakes the job's epoll when it has room. */
    struct pollfd state = {fd, POLLOUT};
    syscall(SYS_ppoll, &state, 1, &(struct timespec){0}, NULL, 0);
    lock();
    struct queue *queue = find(inode);
    int is_delayed = queue && !(state.revents & (POLLERR | POLLHUP | POLLNVAL)) && wake_thread(), no_memory = 0;
    if (is_delayed && state.revents & POLLOUT && queue->bytes < WINDOW) {
      size_t room = WINDOW - queue->bytes, size = total - taken < room ? total - taken : room;
      struct chunk *chunk = append(queue, fd, size, DATA);
      if (chunk) gather(chunk->data, parts, taken, size), taken += size;
      no_memory = !chunk;
    }
    unlock();
    if (taken == total || (taken && (!blocks || no_memory))) return taken;
    if (no_memory) return -ENOBUFS;
    if (!is_delayed) return taken ? send_the_rest(fd, parts, count, taken, flags) : 0;
    if (!blocks && !(state.revents & POLLOUT)) return -EAGAIN;
    if (nap() && blocks && (taken || expects_interruption())) return taken ? (ssize_t)taken : -EINTR;
    if (now() > deadline) return taken ? (ssize_t)taken : -EAGAIN;
  }
}

/* Stands in for a send: returns its result, or NOT_DELAYED if the real call is to be made. */
static ssize_t delay(int fd, const struct iovec *parts, size_t count, int flags) {
  ssize_t result = enqueue(fd, parts, count, flags);
  if (result < 0) return errno = -result, -1;
  return result ?: NOT_DELAYED;
}

/* Waits until what is queued now has left, but not long for a peer that has stopped reading.
 * Call it before another process or program can use this one's sockets. It takes no lock, so any child may.
 */
void send_what_is_queued(void) {
  if (IDLE) return;
  KEEP_ERRNO;
  int64_t began = now(), queued;
  while ((queued = oldest_queued) && queued <= began && now() - oldest_due < 2 * PATIENCE) nap();
}

void before_another_program(void) { send_what_is_queued(); }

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
  KEEP_ERRNO;
  for (int64_t began = inode ? now() : 0; inode; nap()) {
    lock();
    struct queue *queue = find(inode);
    int is_behind = queue && queue->first && queue->first->queued <= began;
    unlock();
    if (!is_behind) break;
  }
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
  int64_t inode = IDLE || (how != SHUT_WR && how != SHUT_RDWR) ? 0 : inode_of(fd);
  if (!inode) return REAL(shutdown)(fd, how);
  int before = errno;
  lock();
  struct queue *queue = find(inode);
  int is_queued = queue && queue->first && wake_thread() && append(queue, fd, 0, how);
  unlock();
  errno = before;
  return is_queued ? 0 : REAL(shutdown)(fd, how);
}

/* What a process has sent arrives even if it exits. */
__attribute__((destructor)) static void before_exit(void) {
  if (thread_is_ours()) send_what_is_queued();
}

EXPORT void _exit(int status) {
  before_exit();
  for (;;) REAL(_exit)(status);
}
