/* Uses sockets in ways that a preloaded library can get wrong. Its arguments are the way, and an echo server's port. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (dprintf(1, "failed: %s\n", #condition), _Exit(1)))

static int port, shared;
static char plenty[1 << 20];

static int dial(void) {
  struct sockaddr_in server = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(!connect(fd, (struct sockaddr *)&server, sizeof server));
  return fd;
}

static void trip(int fd) {
  char byte;
  CHECK(write(fd, "t", 1) == 1 && read(fd, &byte, 1) == 1);
}

static void send_one(void) { CHECK(write(shared, "s", 1) == 1); }

static void send_in_handler(int number) { send_one(); }

static void do_nothing(int number) {}

static void alarm_every(int microseconds, void (*handler)(int), int flags) {
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL);
}

static void await_success(int child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child && !status);
}

static void sends_from_a_signal_handler(void) {
  shared = dial();
  alarm_every(500, send_in_handler, SA_RESTART);
  for (int round = 0; round < 20000; round++) send_one();
  alarm_every(0, do_nothing, SA_RESTART);
}

static void sends_from_a_fork_handler(void) {
  pthread_atfork(send_one, send_one, NULL);
  shared = dial();
  int child = fork();
  if (!child) trip(dial()), _exit(0);
  await_success(child);
}

static void *send_for_ever(void *unused) {
  for (;;) send_one(), usleep(50);
}

static void forks_with_no_handlers(void) {
  pthread_t thread;
  shared = dial();
  pthread_create(&thread, NULL, send_for_ever, NULL);
  int child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
  if (!child) trip(shared), _exit(0);
  await_success(child);
}

static void *dial_when_cancelled(void *unused) {
  pthread_cancel(pthread_self());
  return dial(), unused;
}

static void cancels_a_thread(void) {
  pthread_t thread;
  void *result;
  pthread_create(&thread, NULL, dial_when_cancelled, NULL);
  CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
  trip(dial());
}

static void *work_with_many_variables(void *env) {
  int child;
  trip(dial());
  CHECK(!posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, env));
  return await_success(child), NULL;
}

static void has_a_small_stack(void) {
  static char *env[20001];
  for (int index = 0; index < 20000; index++) env[index] = "A=b";
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  CHECK(!pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN));
  CHECK(!pthread_create(&thread, &attributes, work_with_many_variables, env) && !pthread_join(thread, NULL));
}

static void keeps_its_errors(void) {
  CHECK(!dlopen("/no/such.so", RTLD_NOW));
  errno = EDOM;
  int fd = dial(), server = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(write(fd, "e", 1) == 1 && send(fd, "e", 1, 0) == 1 && !shutdown(fd, SHUT_WR));
  struct sockaddr_in own = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  CHECK(!bind(server, (struct sockaddr *)&own, sizeof own) && !listen(server, 1));
  CHECK(errno == EDOM);
  CHECK(dlerror());
}

/* As a daemon does. Its files then have the numbers that the library's own descriptors had. */
static void closes_every_descriptor(void) {
  int kept = dial(), files[100];
  struct stat status;
  trip(kept);
  for (int fd = kept + 1; fd < 1024; fd++) close(fd);
  for (int index = 0; index < 100; index++) files[index] = open("/tmp", O_TMPFILE | O_RDWR, 0600);
  CHECK(write(kept, "k", 1) == 1);
  int child = fork();
  for (int index = 0; index < 100; index++) CHECK(!fstat(files[index], &status) && !status.st_size);
  if (!child) _exit(0);
  await_success(child);
  trip(dial());
}

static void is_interrupted_in_a_send(void) {
  int fd = dial();
  alarm_every(100000, do_nothing, 0);
  /* It reads no echo, so the connection fills up. */
  while (write(fd, plenty, sizeof plenty) > 0) {}
  CHECK(errno == EINTR);
  alarm_every(0, do_nothing, 0);
}

static void has_a_send_timeout(void) {
  int fd = dial();
  setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){0, 100000}, sizeof(struct timeval));
  while (write(fd, plenty, sizeof plenty) > 0) {}
  CHECK(errno == EAGAIN);
}

int main(int count, char **words) {
  port = atoi(words[2]);
#define WAY(name) if (!strcmp(words[1], #name)) name(), dprintf(1, "ok\n")
  WAY(sends_from_a_signal_handler);
  WAY(sends_from_a_fork_handler);
  WAY(forks_with_no_handlers);
  WAY(cancels_a_thread);
  WAY(has_a_small_stack);
  WAY(keeps_its_errors);
  WAY(closes_every_descriptor);
  WAY(is_interrupted_in_a_send);
  WAY(has_a_send_timeout);
}
