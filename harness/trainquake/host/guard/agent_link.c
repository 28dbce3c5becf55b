/* System calls, and the library's end of the agent's socket. server.py is the other. */
#include "interposer.h"
#include <linux/filter.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

/* A batch job may start before the agent on its node does. In twentieths of a second. */
#define PATIENCE 2400
#define FILTER_ROOM 4096

static struct guard guard;
static int is_attached;
#define ADDRESS (guard.variable + sizeof VARIABLE)

long kernel(long number, const long a[6]) {
#if defined __x86_64__
  register long r10 __asm__("r10") = a[3], r8 __asm__("r8") = a[4], r9 __asm__("r9") = a[5];
  __asm__ volatile("syscall" : "+a"(number) : "D"(a[0]), "S"(a[1]), "d"(a[2]), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
  return number;
#elif defined __aarch64__
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = a[0], x1 __asm__("x1") = a[1], x2 __asm__("x2") = a[2];
  register long x3 __asm__("x3") = a[3], x4 __asm__("x4") = a[4], x5 __asm__("x5") = a[5];
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
  return x0;
#else
#error "only x86-64 and AArch64 are supported"
#endif
}

long with_errno(long result) {
  if (result >= 0 || result < -4095) return result;
  errno = -result;
  return -1;
}

int error_in(const char *path) {
  if (KERNEL(faccessat, -1, path, F_OK) == -EFAULT) return EFAULT;
  return strnlen(path, PATH_MAX) == PATH_MAX ? ENAMETOOLONG : 0;
}

#define UNINTERRUPTED(call) ({ long outcome; while ((outcome = (call)) == -EINTR) continue; outcome; })

static long dial(void) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  struct ucred peer = {0};
  socklen_t room = sizeof peer;
  size_t length = strlen(ADDRESS);
  memcpy(address.sun_path, ADDRESS, length);
  if (*ADDRESS == '@') *address.sun_path = 0;
  long agent = KERNEL(socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC);
  if (agent < 0) return agent;
  long failed = UNINTERRUPTED(KERNEL(connect, agent, &address, offsetof(struct sockaddr_un, sun_path) + length));
  /* Anyone may bind an abstract socket. */
  if (!failed && *ADDRESS == '@') failed = KERNEL(getsockopt, agent, SOL_SOCKET, SO_PEERCRED, &peer, &room) || peer.uid != KERNEL(getuid, 0);
  if (!failed) return agent;
  KERNEL(close, agent);
  return -EPERM;
}

union one_descriptor {
  struct cmsghdr header;
  char room[CMSG_SPACE(sizeof(int))];
};

static struct reply exchange(long agent, long number, const long arguments[6], int strings, char *text, size_t room) {
  struct reply reply = {.descriptor = -1};
  long head[2] = {number, KERNEL(gettid, 0)};
  struct iovec pieces[5] = {{head, sizeof head}, {(void *)arguments, 6 * sizeof *arguments}};
  struct msghdr message = {.msg_iov = pieces, .msg_iovlen = 2};
  for (int index = 0; index < 6; index++) {
    char *string = (char *)arguments[index];
    if (!(strings >> index & 1 && string)) continue;
    int error = error_in(string);
    if (error) return (struct reply){1, -error, -1, 0};
    pieces[message.msg_iovlen++] = (struct iovec){string, strlen(string) + 1};
  }
  long count = UNINTERRUPTED(KERNEL(sendmsg, agent, &message, MSG_NOSIGNAL));
  union one_descriptor control;
  pieces[0] = (struct iovec){&reply, sizeof head}, pieces[1] = (struct iovec){text, room};
  message = (struct msghdr){.msg_iov = pieces, .msg_iovlen = 2, .msg_control = &control, .msg_controllen = sizeof control};
  if (count > 0) count = UNINTERRUPTED(KERNEL(recvmsg, agent, &message, MSG_CMSG_CLOEXEC));
  if (count < (long)sizeof head) return (struct reply){1, -EPERM, -1, 0};
  if (message.msg_flags & MSG_CTRUNC) return (struct reply){1, -EMFILE, -1, 0};
  if (message.msg_controllen) memcpy(&reply.descriptor, CMSG_DATA(&control.header), sizeof(int));
  reply.length = count - sizeof head;
  return reply;
}

/* With no agent to ask, the call fails. */
struct reply ask(long number, const long arguments[6], int strings, char *text, size_t room) {
  long agent = dial();
  if (agent < 0) return (struct reply){1, agent, -1, 0};
  struct reply reply = exchange(agent, number, arguments, strings, text, room);
  KERNEL(close, agent);
  return reply;
}

static void install_filter(long agent, struct sock_fprog program, long flags) {
  int listener = KERNEL(seccomp, 1, flags, &program);
  if (listener == -EACCES && !KERNEL(prctl, PR_SET_NO_NEW_PRIVS, 1)) listener = KERNEL(seccomp, 1, flags, &program);
  if (listener < 0) return;
  union one_descriptor control = {.header = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
  memcpy(CMSG_DATA(&control.header), &listener, sizeof(int));
  struct iovec piece = {".", 1};
  struct msghdr message = {.msg_iov = &piece, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  UNINTERRUPTED(KERNEL(sendmsg, agent, &message, MSG_NOSIGNAL));
  KERNEL(close, listener);
}

static int has_filter(void) { return kernel(PRESENCE, LONGS(0, 0, 0, 0, 0, 0)) == -PRESENCE; }

/* The child of a warm parent calls this again, once it has its variables. */
EXPORT void trainquake_attach_guard(void) {
  const char *address = getenv(VARIABLE);
  /* Before the C library has started there are no variables. */
  is_attached = environ != NULL;
  if (!address || strlen(address) >= sizeof guard.variable - sizeof VARIABLE) return;
  strcpy(stpcpy(guard.variable, VARIABLE "="), address);
  long agent, is_batch = *address == '@';
  for (int tries = 0; (agent = dial()) < 0 && is_batch && tries < PATIENCE; tries++) KERNEL(nanosleep, (&(struct timespec){0, 50000000}));
  long memory = agent < 0 ? agent : KERNEL(mmap, 0, FILTER_ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  if (memory > 0) {
    struct reply reply = exchange(agent, GREET, LONGS(is_batch && !has_filter(), 0, 0, 0, 0, 0), 0, (char *)memory, FILTER_ROOM);
    long table = KERNEL(mmap, 0, sizeof *guard.table, PROT_READ, MAP_SHARED, reply.descriptor);
    if (table > 0) guard.table = (struct table *)table;
    if (reply.length) install_filter(agent, (struct sock_fprog){reply.length / sizeof(struct sock_filter), (void *)memory}, reply.result);
    KERNEL(close, reply.descriptor), KERNEL(munmap, memory, FILTER_ROOM);
  }
  if (agent >= 0) KERNEL(close, agent);
  guard.kernel_holds_calls = has_filter();
  if (guard.table || guard.kernel_holds_calls) return;
  static const char reason[] = "trainquake: no agent answers, so nothing would keep your files safe from this program\n";
  KERNEL(write, 2, reason, sizeof reason - 1), KERNEL(exit_group, 126);
}

/* Other libraries' constructors may run before this one's. */
const struct guard *the_guard(void) {
  if (!is_attached) trainquake_attach_guard();
  return &guard;
}

__attribute__((constructor)) static void attach(void) { the_guard(); }
