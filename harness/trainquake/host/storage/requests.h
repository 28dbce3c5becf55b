/* Finds whether a file is watched, and speaks to the agent about it.
 *
 * Each operation has its own memory and its own connection. So nothing is locked, and nothing is shared with
 * another thread, a signal handler or a forked child.
 */

/* The probe sets these. probe/storage.py has the same fields. */
EXPORT struct {
  int pid, thread, rank, global_rank, step, background_step, loading;
} trainquake_rank = {0, 0, -1, -1, -1, -1, 0};

/* Kept here, since getenv may crash while another thread sets a variable. */
enum { FOLDER, AGENT, ATTEMPT, LOCAL_RANK, RANK, VARIABLES };
static const char *const variable_names[] = {"TRAINQUAKE_STORAGE", "TRAINQUAKE_AGENT", "TRAINQUAKE_ATTEMPT",
                                             "LOCAL_RANK", "RANK"};
static const char *volatile variables[VARIABLES];
/* Set when an operation went unreported for want of a descriptor or of memory. The next request says so. */
static volatile int has_missed;

/* It is mapped, since the caller's stack may be a signal handler's. */
struct request {
  int socket; /* -1 if the agent was not asked */
  ino_t socket_inode;
  int cancel_state;
  /* A write may be cut only at a multiple of this. */
  long unit;
  struct { long error, allowed; } answer;
  /* `created` is the inode of a file that the call has made. */
  struct { long error, created; } outcome;
  struct stat status;
  struct sockaddr_un address;
  char path[PATH_MAX], to[PATH_MAX], message[6 * PATH_MAX];
};

/* Until `finish`, the thread is not cancelled: that would leave the agent waiting. */
static struct request *begin(void) {
  if (!variables[FOLDER] || !variables[AGENT] || !variables[ATTEMPT]) return NULL;
  long memory = RAW(SYS_mmap, 0, sizeof(struct request), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory < 0) return has_missed = 1, NULL;
  struct request *request = (struct request *)memory;
  request->socket = -1, request->unit = 1;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &request->cancel_state);
  return request;
}

static void finish(struct request *request) {
  if (!request) return;
  int state = request->cancel_state;
  RAW(SYS_munmap, request, sizeof *request);
  pthread_setcancelstate(state, &state);
}

/* As much of it as there is room for. Empty if it has none. */
static APART size_t path_of(int fd, char *path, size_t room) {
  char link[32] = "";
  struct text text = {link, 0, sizeof link - 1};
  add_string(&text, "/proc/self/fd/");
  add_number(&text, fd);
  long length = RAW(SYS_readlinkat, AT_FDCWD, link, path, room - 1);
  if (length < 0) length = 0;
  path[length] = 0;
  return length;
}

static int is_watched(const char *path) {
  const char *folder = variables[FOLDER];
  size_t length = strlen(folder);
  return length && !strncmp(path, folder, length) && (path[length] == '/' || !path[length]);
}

/* Whether `name` is watched. Links are followed in its folder's path, and not in its last part. */
static int resolve(struct request *request, int folder, const char *name, char *path) {
  /* The kernel refuses a bad pointer, which would crash us. */
  long error = RAW(SYS_newfstatat, folder, name, &request->status, AT_SYMLINK_NOFOLLOW);
  if ((error && error != -ENOENT) || !*name) return 0;
  size_t length = strlen(name);
  while (length > 1 && name[length - 1] == '/') length--;
  size_t start = length;
  while (start && name[start - 1] != '/') start--;
  if (length + 2 > PATH_MAX) return 0;
  memcpy(path, name, start);
  path[start] = '.', path[start + 1] = 0;
  long fd = RAW(SYS_openat, folder, path, O_PATH | O_CLOEXEC);
  size_t used = fd < 0 ? 0 : path_of(fd, path, PATH_MAX);
  if (fd >= 0) RAW(SYS_close, fd);
  if (!used || used + length - start + 2 > PATH_MAX) return *path = 0;
  if (used > 1) path[used++] = '/';
  memcpy(path + used, name + start, length - start);
  path[used + length - start] = 0;
  return is_watched(path);
}

static struct request *unless_unwatched(struct request *request, int watched) {
  if (watched) return request;
  finish(request);
  return NULL;
}

static struct request *request_for_name(int folder, const char *name) {
  struct request *request = begin();
  return unless_unwatched(request, request && resolve(request, folder, name, request->path));
}

/* Most calls end here, so it maps nothing. `type` is S_IFREG, or 0 for any. */
static APART int may_be_watched(int fd, mode_t type) {
  union { struct stat status; char start[160]; } seen;
  const char *folder = variables[FOLDER];
  if (!folder || RAW(SYS_fstat, fd, &seen.status) || !seen.status.st_nlink) return 0;
  if (type && (seen.status.st_mode & S_IFMT) != type) return 0;
  size_t length = path_of(fd, seen.start, sizeof seen.start), wanted = strlen(folder);
  return length && !strncmp(seen.start, folder, length < wanted ? length : wanted);
}

/* What is opened for appending is a log. */
static struct request *request_for_fd(int fd, mode_t type) {
  struct request *request = may_be_watched(fd, type) ? begin() : NULL;
  if (!request) return NULL;
  long flags = RAW(SYS_fcntl, fd, F_GETFL);
  if (flags & O_DIRECT) request->unit = 4096;
  return unless_unwatched(request, !(flags & O_APPEND) && path_of(fd, request->path, PATH_MAX) && is_watched(request->path));
}

static int rank_number(int known, int variable) {
  const char *digits = variables[variable];
  unsigned number = 0;
  if (known >= 0 || !digits) return known;
  for (; *digits >= '0' && *digits <= '9'; digits++) number = number * 10 + (*digits - '0');
  return number;
}

/* Not so if the job has closed every descriptor meanwhile. That number may then be one of its files. */
static int is_connected(struct request *request) {
  return request->socket >= 0 && !RAW(SYS_fstat, request->socket, &request->status) &&
         S_ISSOCK(request->status.st_mode) && request->status.st_ino == request->socket_inode;
}

static void hang_up(struct request *request) {
  if (is_connected(request)) RAW(SYS_close, request->socket);
  request->socket = -1;
}

/* The socket gives up the lowest free number, which an `open` is owed, and any of a closed standard stream. */
static void dial(struct request *request, int leaves_a_descriptor) {
  long fd = RAW(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), error;
  if (fd >= 0 && (fd < 3 || leaves_a_descriptor)) {
    long lowest = fd;
    fd = RAW(SYS_fcntl, lowest, F_DUPFD_CLOEXEC, lowest < 3 ? 3 : lowest + 1);
    RAW(SYS_close, lowest);
  }
  if (fd < 0 || RAW(SYS_fstat, fd, &request->status)) {
    has_missed = 1;
    return;
  }
  request->socket = fd, request->socket_inode = request->status.st_ino;
  struct text address = {request->address.sun_path, 0, sizeof request->address.sun_path - 1};
  request->address.sun_family = AF_UNIX;
  add_string(&address, variables[AGENT]);
  add_string(&address, ".storage");
  while ((error = RAW(SYS_connect, fd, &request->address, sizeof request->address)) == -EINTR) continue;
  if (error) hang_up(request);
}

static int exchange(struct request *request, const void *said, size_t size, void *heard, size_t room) {
  long count = -EINTR;
  while (count == -EINTR && is_connected(request)) count = RAW(SYS_sendto, request->socket, said, size, MSG_NOSIGNAL);
  if (count < 0) return 0;
  count = -EINTR;
  while (count == -EINTR && is_connected(request)) count = RAW(SYS_recvfrom, request->socket, heard, room);
  return count == (long)room;
}

static void add_field(struct text *text, long number) {
  add_byte(text, ' ');
  add_number(text, number);
}

/* Whether the operation is to be made. With no agent to ask, it is. */
static APART int ask(struct request *request, const char *kind, size_t size) {
  dial(request, !strcmp(kind, "create"));
  if (request->socket >= 0) {
    struct text text = {request->message, 0, sizeof request->message};
    int missed = has_missed;
    if (missed) has_missed = 0;
    add_string(&text, kind);
    add_field(&text, size);
    add_field(&text, request->unit);
    add_field(&text, missed);
    add_field(&text, trainquake_rank.pid);
    add_field(&text, trainquake_rank.pid && RAW(SYS_gettid, 0) != trainquake_rank.thread);
    add_field(&text, rank_number(trainquake_rank.rank, LOCAL_RANK));
    add_field(&text, rank_number(trainquake_rank.global_rank, RANK));
    add_field(&text, trainquake_rank.step);
    add_field(&text, trainquake_rank.background_step);
    add_byte(&text, 0), add_string(&text, variables[ATTEMPT]);
    add_byte(&text, 0), add_string(&text, request->path);
    add_byte(&text, 0), add_string(&text, request->to);
    add_python_stack(&text);
    if (exchange(request, text.bytes, text.used, &request->answer, sizeof request->answer)) return !request->answer.error;
    hang_up(request);
  }
  request->answer.error = 0, request->answer.allowed = size;
  return 1;
}

/* The agent answers once it has taken note of what the operation did. */
static long tell(struct request *request, long result) {
  char heard;
  if (request->answer.error) errno = request->answer.error;
  request->outcome.error = result < 0 ? errno : 0;
  exchange(request, &request->outcome, sizeof request->outcome, &heard, 1);
  hang_up(request);
  return result;
}

/* Tells the agent of a file that is no part of a save, but could be moved into one. No fault acts on this. */
static void note(struct request *request, const char *kind) {
  dev_t device = request->status.st_dev;
  ino_t inode = request->status.st_ino;
  int is_elsewhere = !RAW(SYS_newfstatat, AT_FDCWD, variables[FOLDER], &request->status, 0) && request->status.st_dev != device;
  if (is_elsewhere && !is_watched(request->path)) return;
  ask(request, kind, inode);
  hang_up(request);
}

static void note_fd(const char *kind, int fd) {
  struct request *request = fd < 0 ? NULL : begin();
  if (request && !RAW(SYS_fstat, fd, &request->status) && path_of(fd, request->path, PATH_MAX)) note(request, kind);
  finish(request);
}

static void note_new_folder(int folder, const char *name) {
  struct request *request = begin();
  if (request) resolve(request, folder, name, request->path);
  if (request && *request->path) note(request, "note-created");
  finish(request);
}
