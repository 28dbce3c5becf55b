/* A process's link to its agent, and the thread that does what the agent asks. Both begin at its first connection. */
#include "interposer.h"
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/un.h>

/* pthread_atfork itself is in a static part of glibc. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int owner, control = -1, wakeup = -1;

static int dial(const char *path) {
  struct sockaddr_un address = {AF_UNIX};
  strncpy(address.sun_path, path, sizeof address.sun_path - 1);
  int link = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  while (link >= 0 && syscall(SYS_connect, link, &address, sizeof address)) {
    if (errno == EINTR) continue;
    close(link);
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
  do size = recv(link, message, sizeof *message, 0);
  while (size < 0 && errno == EINTR);
  return size == sizeof *message;
}

static void obey(struct message *message) {
  pthread_mutex_lock(&lock);
  if (message->kind == DELAY) set_delay(message);
  if (message->kind == BREAK) message->values[0] = break_queue_pair(message->values[0]);
  pthread_mutex_unlock(&lock);
  /* The job may have closed that descriptor by now. */
  if (message->kind != LEND || !post(control, message, message->values[0])) post(control, message, -1);
}

static void *serve(void *unused) {
  struct pollfd polled[2 + MOST_POLLED] = {{control, POLLIN}, {wakeup, POLLIN}};
  for (;;) {
    int full = 0;
    pthread_mutex_lock(&lock);
    int64_t wait = send_what_is_due(polled + 2, &full);
    pthread_mutex_unlock(&lock);
    struct timespec timeout = {wait / 1000000000, wait % 1000000000};
    if (ppoll(polled, 2 + full, wait < 0 ? NULL : &timeout, NULL) <= 0) continue;
    eventfd_t count;
    struct message message;
    if (polled[1].revents && eventfd_read(wakeup, &count)) return unused;
    if (polled[0].revents && take(control, &message)) obey(&message);
    else if (polled[0].revents) polled[0].fd = -1;
  }
}

static void before_fork(void) {
  send_what_is_queued();
  pthread_mutex_lock(&lock);
}

static void in_parent(void) { pthread_mutex_unlock(&lock); }

static void in_child(void) {
  if (control >= 0) close(control), close(wakeup);
  control = wakeup = -1;
  forget_delays();
  forget_queue_pairs();
  pthread_mutex_unlock(&lock);
}

static void start_thread(const char *path) {
  struct message hello = {REGISTER};
  if (!owner) __register_atfork(before_fork, in_parent, in_child, NULL);
  owner = getpid();
  if ((control = dial(path)) < 0) return;
  wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (!post(control, &hello, -1) || !take(control, &hello)) return;
  /* The job's signals are for its own threads. */
  sigset_t all, before;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_create(&thread, NULL, serve, NULL);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Returns when the agent has applied the faults that are in force. If that half is off, it does nothing. */
void tell_agent(int half, struct message *message, int fd) {
  const char *path = agent_for(half);
  if (!path) return;
  int before = errno;
  pthread_mutex_lock(&lock);
  if (!thread_is_ours()) start_thread(path);
  pthread_mutex_unlock(&lock);
  int link = dial(path);
  if (link >= 0 && post(link, message, fd)) take(link, message);
  if (link >= 0) close(link);
  errno = before;
}

void wake_thread(void) { eventfd_write(wakeup, 1); }

int thread_is_ours(void) { return owner == getpid(); }
