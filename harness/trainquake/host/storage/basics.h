/* What the interposer uses in place of the C library, whose own are not safe in a signal handler or on a small stack. */
#define EXPORT __attribute__((visibility("default")))
/* So that a caller's frame does not grow by this one's variables. */
#define APART __attribute__((noinline))

/* A system call that leaves errno alone, and at which no thread is cancelled. An error is its negative number. */
#define RAW(...) RAW_WITH_SIX(__VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define RAW_WITH_SIX(number, a, b, c, d, e, f, ...) \
  raw(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

static APART long raw(long number, long a, long b, long c, long d, long e, long f) {
  int before = errno;
  long result = syscall(number, a, b, c, d, e, f);
  if (result == -1) result = -errno;
  errno = before;
  return result;
}

/* What does not fit is left off. */
struct text {
  char *bytes;
  size_t used, room;
};

static void add_byte(struct text *text, char byte) {
  if (text->used < text->room) text->bytes[text->used++] = byte;
}

static void add_string(struct text *text, const char *string) {
  while (*string) add_byte(text, *string++);
}

static void add_number(struct text *text, long number) {
  unsigned long rest = number < 0 ? -(unsigned long)number : (unsigned long)number, unit = 1;
  if (number < 0) add_byte(text, '-');
  while (rest / unit >= 10) unit *= 10;
  for (; unit; unit /= 10) add_byte(text, '0' + rest / unit % 10);
}
