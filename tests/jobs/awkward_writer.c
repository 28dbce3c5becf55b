/* Writes files in the current folder, in the way that its argument names. Every way is correct. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(what) ((what) ? (void)0 : (fprintf(stderr, "line %d: %s (errno %d)\n", __LINE__, #what, errno), _exit(1)))
#define CREATE(name) open(name, O_WRONLY | O_CREAT | O_TRUNC, 0644)

static volatile int shared, count, stop;

static off_t size_of(int fd) {
  struct stat status;
  CHECK(!fstat(fd, &status));
  return status.st_size;
}

static void save(const char *name) {
  int fd = CREATE(name);
  struct iovec pieces[] = {{"ab", 2}, {"", 0}, {"cde", 3}};
  CHECK(fd >= 0 && writev(fd, pieces, 3) == 5 && write(fd, "fg", 2) == 2 && !fdatasync(fd) && size_of(fd) == 7);
  CHECK(!close(fd) && !rename(name, "last"));
}

static char stack[1 << 17];
static char *volatile handlers_frame;

static void save_in_a_handler(int number) {
  handlers_frame = __builtin_frame_address(0);
  save("a");
}

/* Prints how many bytes of the stack the calls took. */
static void small_stack(void) {
  memset(stack, 0x5a, sizeof stack);
  CHECK(!sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL));
  sigaction(SIGUSR1, &(struct sigaction){.sa_handler = save_in_a_handler, .sa_flags = SA_ONSTACK}, NULL);
  raise(SIGUSR1);
  char *deepest = stack;
  while (*deepest == 0x5a) deepest++;
  printf("%td\n", handlers_frame - deepest);
}

static void errno_and_dlerror(void) {
  CHECK(!dlopen("no-such-library.so", RTLD_NOW));
  errno = EDOM;
  save("a");
  CHECK(!mkdir("d", 0755) && !rmdir("d") && !close(CREATE("b")) && !remove("b") && !close(CREATE("../outside")));
  CHECK(errno == EDOM && dlerror());
  CHECK(unlink("absent") == -1 && errno == ENOENT);
  CHECK(open("last", O_WRONLY | O_CREAT | O_EXCL, 0644) == -1 && errno == EEXIST);
}

static void bad_pointers(void) {
  void *volatile bad = (void *)8;
  CHECK(CREATE(bad) == -1 && errno == EFAULT && rename("a", bad) == -1 && unlink(bad) == -1 && errno == EFAULT);
  CHECK(writev(CREATE("a"), bad, 2) == -1 && errno == EFAULT);
}

static void lowest_descriptor(void) {
  CHECK(!close(0) && !close(1) && CREATE("a") == 0 && CREATE("b") == 1 && write(1, "ab", 2) == 2);
}

static void full_table(void) {
  int fd = CREATE("a"), last = -1;
  CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, 32}));
  for (int next; (next = dup(fd)) >= 0;) last = next;
  CHECK(write(fd, "ab", 2) == 2 && !fsync(fd) && CREATE("b") == -1 && errno == EMFILE);
  CHECK(!close(last) && CREATE("b") == last && !rename("b", "c"));
  CHECK(!close(last) && write(fd, "c", 1) == 1);
}

static void every(int microseconds, void (*handler)(int)) {
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = handler}, NULL);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL);
}

static void write_a_byte(int number) {
  int before = errno;
  if (count < 20) CHECK(write(shared, "x", 1) == 1), count++;
  errno = before;
}

static void re_entry(void) {
  shared = CREATE("signals");
  every(2000, write_a_byte);
  while (count < 20) save("a");
  CHECK(size_of(shared) == 20);
}

/* As a daemon does that closes what it does not know, and then opens its own. */
static void take_every_descriptor(int number) {
  for (int fd = shared + 1; fd < 16; fd++) dup2(shared, fd);
  count++;
}

static void taken_descriptors(void) {
  int fd = CREATE("a");
  shared = CREATE("mine");
  for (int round = 0; round < 20; round++) {
    for (int other = shared + 1; other < 16; other++) close(other);
    count = 0;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = take_every_descriptor}, NULL);
    ualarm(1000 + 37 * round, 0);
    while (!count) CHECK(write(fd, "a", 1) == 1);
  }
  CHECK(size_of(shared) == 0);
}

static void *write_for_ever(void *unused) {
  while (!stop) CHECK(pwrite(shared, "ab", 2, 0) == 2), count++;
  return NULL;
}

static pthread_t writer(void) {
  pthread_t thread;
  count = 0;
  CHECK(!pthread_create(&thread, NULL, write_for_ever, NULL));
  while (!count) usleep(100);
  return thread;
}

static void cancellation(void) {
  shared = CREATE("a");
  for (int round = 0; round < 10; round++) {
    pthread_t thread = writer();
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL));
  }
  for (int fd = shared + 1; fd < 32; fd++) CHECK(fcntl(fd, F_GETFD) == -1);
}

static void *open_the_pipe(void *unused) { return CREATE("pipe"), NULL; }

static void cancellation_at_a_pipe(void) {
  pthread_t thread;
  CHECK(!mkfifo("pipe", 0644) && !pthread_create(&thread, NULL, open_the_pipe, NULL));
  usleep(20000);
  CHECK(!pthread_cancel(thread) && !pthread_join(thread, NULL) && !unlink("pipe"));
  save("a");
}

static void forks(void) {
  shared = CREATE("a");
  pthread_t thread = writer();
  for (int round = 0, status; round < 10; round++) {
    if (!fork()) save("child"), _exit(0);
    CHECK(wait(&status) > 0 && !status);
  }
  stop = 1, pthread_join(thread, NULL);
}

static void changing_variables(void) {
  char name[16];
  shared = CREATE("a");
  pthread_t thread = writer();
  for (int round = 0; round < 2000; round++) sprintf(name, "V%d", round), setenv(name, "1", 1);
  clearenv();
  stop = 1, pthread_join(thread, NULL);
  save("a");
}

#define WAY(name) if (!strcmp(arguments[1], #name)) return name(), 0;

int main(int length, char **arguments) {
  WAY(small_stack)
  WAY(errno_and_dlerror)
  WAY(bad_pointers)
  WAY(lowest_descriptor)
  WAY(full_table)
  WAY(re_entry)
  WAY(taken_descriptors)
  WAY(cancellation)
  WAY(cancellation_at_a_pipe)
  WAY(forks)
  WAY(changing_variables)
  return 2;
}
