/* A process's link to its agent, and the thread that does what the agent asks. Both begin at its first connection. */
#include "interposer.h"
#include <sys/un.h>

/* pthread_atfork itself is in a static part of glibc. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);

/* The job may count on getting the lowest numbers. */
#define LOWEST_HELD 40

const char *const variables[MOST_VARIABLES] = {"TRAINQUAKE_SOCKETS", "TRAINQUAKE_VERBS"};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static sigset_t holders_signals;
/* The process that this state belongs to, and the one in which a thread is making the link. */
static _Atomic int owner, linking;
static struct link { struct held control, wakeup, woken; } current;

static void block_signals(sigset_t *before) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, before);
}

void lock(void) {
  sigset_t before;
  block_signals(&before);
  pthread_mutex_lock(&mutex);
  holders_signals = before;
}

void unlock(void) {
  sigset_t before = holders_signals;
  pthread_mutex_unlock(&mutex);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

struct held hold_copy(int fd) {
  int copy = syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, LOWEST_HELD);
  return (struct held){copy, socket_inode(copy)};
}

static struct held hold(int fd) {
  struct held held = hold_copy(fd);
  close_raw(fd);
  return held;
}

int is_held(struct held held) { return held.inode && socket_inode(held.fd) == held.inode; }

void let_go(struct held *held) {
  if (is_held(*held)) close_raw(held->fd);
  held->inode = 0;
}

static int is_intact(const struct link *link) { return is_held(link->control) && is_held(link->wakeup) && is_held(link->woken); }

static void drop(struct link *link) { let_go(&link->control), let_go(&link->wakeup), let_go(&link->woken); }

static int dial(const char *path) {
  struct sockaddr_un address = {AF_UNIX};
  strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  int link = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  while (link >= 0 && syscall(SYS_connect, link, &address, sizeof address)) {
    if (errno == EINTR) continue;
    close_raw(link);
    return -1;
  }
  return link;
}

/* `fd` goes with the message, unless it is negative. */
static int post(int link, struct message *message, int fd) {
  union { struct cmsghdr header; char room[CMSG_SPACE(sizeof fd)]; } rights = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
  memcpy(CMSG_DATA(&rights.header), &fd, sizeof fd);
  struct iovec data = {message, sizeof *message};
  struct msghdr all = {.msg_iov = &data, .msg_iovlen = 1};
  if (fd >= 0) all.msg_control = &rights, all.msg_controllen = sizeof rights;
  long sent;
  do sent = syscall(SYS_sendmsg, link, &all, MSG_NOSIGNAL);
  while (sent < 0 && errno == EINTR);
  return sent > 0;
}

static int take(int link, struct message *message) {
  long size;
  do size = syscall(SYS_recvfrom, link, message, sizeof *message, 0, NULL, NULL);
  while (size < 0 && errno == EINTR);
  return size == sizeof *message;
}

static void obey(int control, struct message *message) {
  if (message->kind == DELAY) set_delay(message);
  if (message->kind == BREAK) message->values[0] = break_queue_pair(message->values[0]);
  /* The job may have closed that descriptor by now. A copy of one of its files would hold that file's locks. */
  int lent = message->kind == LEND && socket_inode(message->values[0]) ? message->values[0] : -1;
  if (lent < 0 || !post(control, message, lent)) post(control, message, -1);
}

/* It ends when the job has closed a descriptor of its link. The next connection then makes a new one. */
static void *serve(void *unused) {
  lock();
  struct link link = current;
  unlock();
  struct pollfd polled[2 + MOST_POLLED] = {{link.control.fd, POLLIN}, {link.woken.fd, POLLIN}};
  for (;;) {
    int full = 0;
    int64_t wait = send_what_is_due(polled + 2, &full);
    struct timespec timeout = {wait / 1000000000, wait % 1000000000};
    int ready = ppoll(polled, 2 + full, wait < 0 ? NULL : &timeout, NULL);
    if (!is_intact(&link)) break;
    struct message message;
    if (ready <= 0) continue;
    while (polled[1].revents && syscall(SYS_recvfrom, link.woken.fd, &message, 1, MSG_DONTWAIT, NULL, NULL) > 0) {}
    if (polled[0].revents && take(link.control.fd, &message)) obey(link.control.fd, &message);
    else if (polled[0].revents) polled[0].fd = -1;
  }
  lock();
  if (current.control.inode == link.control.inode) drop(&current), forget_delays();
  unlock();
  return unused;
}

/* In the child of a fork, where the lock may be held by a thread that is not there. */
static void forget_parent(void) {
  if (!owner || thread_is_ours()) return;
  KEEP_ERRNO;
  mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  drop(&current);
  forget_delays();
  forget_queue_pairs();
  owner = 0;
}

/* The lock is not held across a fork, since another library's handler may send. */
__attribute__((constructor)) static void follow_forks(void) { __register_atfork(send_what_is_queued, NULL, forget_parent, NULL); }

/* The thread inherits the blocked signals: the job's signals are for its own threads. */
static void make_link(const char *path) {
  struct message hello = {REGISTER};
  struct link link = {hold(dial(path))};
  int pair[2];
  if (is_held(link.control) && !socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, pair))
    link.wakeup = hold(pair[0]), link.woken = hold(pair[1]);
  if (!is_intact(&link) || !post(link.control.fd, &hello, -1) || !take(link.control.fd, &hello)) return drop(&link);
  lock();
  drop(&current), forget_delays();
  current = link;
  unlock();
  pthread_t thread;
  if (!pthread_create(&thread, NULL, serve, NULL)) return (void)pthread_detach(thread);
  lock();
  drop(&current);
  unlock();
}

void see_to_link(const char *path) {
  sigset_t before;
  block_signals(&before);
  int self = getpid();
  while (__atomic_exchange_n(&linking, self, __ATOMIC_ACQUIRE) == self) syscall(SYS_nanosleep, &(struct timespec){0, 50000}, NULL);
  /* A fork by a raw system call runs no handler. */
  forget_parent();
  owner = self;
  lock();
  int is_linked = is_intact(&current);
  unlock();
  if (!is_linked) make_link(path);
  linking = 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Returns when the agent has applied the faults that are in force. If that half is off, it does nothing. */
void tell_agent(int half, struct message *message, int fd) {
  KEEP_ERRNO;
  const char *path = setting(half);
  if (!path) return;
  see_to_link(path);
  int link = dial(path);
  if (link >= 0 && post(link, message, fd)) take(link, message);
  if (link >= 0) close_raw(link);
}

/* Call it with the lock held. Returns whether there is a thread. */
int wake_thread(void) {
  if (!is_intact(&current)) return 0;
  syscall(SYS_sendto, current.wakeup.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
  return 1;
}

int thread_is_ours(void) { return owner == getpid(); }
