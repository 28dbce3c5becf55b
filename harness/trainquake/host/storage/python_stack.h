/* Reads the calling thread's Python stack, with no lock, no allocation and no change to any object.
 *
 * It must not take the GIL: the caller may hold a lock that the GIL's owner waits for, or be a signal handler.
 * A thread's own frames stand still while it is in a call, and they keep their code alive.
 */
#define MOST_FRAMES 60

/* probe/frames.py has the same fields, and sets them. The numbers are offsets in bytes. */
EXPORT struct {
  int (*is_running)(void);
  uintptr_t (*thread_state)(void);
  int (*line_at)(uintptr_t code, int offset);
  ssize_t (*length)(uintptr_t text);
  uint32_t (*character)(uintptr_t text, ssize_t index);
  uintptr_t code_type;
  long type, top, top_within, caller, code, instruction, first_instruction, file_name;
  long is_set;
} trainquake_python;

/* 0 if it cannot be read: a signal may come while a frame is half made, and Python frees a daemon's at its exit. */
EXPORT uintptr_t trainquake_word_at(uintptr_t address) {
  uintptr_t word = 0;
  struct iovec to = {&word, sizeof word}, from = {(void *)address, sizeof word};
  long count = RAW(SYS_process_vm_readv, RAW(SYS_getpid, 0), &to, 1, &from, 1, 0);
  if (count >= 0 || count == -EFAULT) return word;
  /* Where that call is forbidden: this one reads its argument, and then refuses the rest. */
  if (address && RAW(SYS_rt_sigprocmask, -1, address, 0, 8) != -EFAULT) memcpy(&word, (void *)address, sizeof word);
  return word;
}

static void add_file_name(struct text *text, uintptr_t name) {
  ssize_t length = trainquake_python.length(name);
  for (ssize_t index = 0; index < length; index++) {
    uint32_t character = trainquake_python.character(name, index);
    if (character && character < 128 && character != '\\') {
      add_byte(text, character);
      continue;
    }
    add_string(text, "\\U");
    for (int shift = 28; shift >= 0; shift -= 4) add_byte(text, "0123456789abcdef"[character >> shift & 15]);
  }
}

/* Each frame as a zero byte and "file:line", innermost first. */
static void add_python_stack(struct text *text) {
  __typeof__(trainquake_python) *python = &trainquake_python;
  uintptr_t state = python->is_set && python->is_running() ? python->thread_state() : 0;
  uintptr_t frame = state ? trainquake_word_at(state + python->top) : 0;
  if (frame && python->top_within >= 0) frame = trainquake_word_at(frame + python->top_within);
  for (int depth = 0; frame && depth < MOST_FRAMES; depth++, frame = trainquake_word_at(frame + python->caller)) {
    /* The low bits may be a tag. A frame by which C has entered Python has no code. */
    uintptr_t code = trainquake_word_at(frame + python->code) & ~(uintptr_t)3;
    if (trainquake_word_at(code + python->type) != python->code_type) continue;
    uintptr_t instruction = trainquake_word_at(frame + python->instruction);
    /* Python 3.10 counts instructions of two bytes. Later ones point at them. */
    uintptr_t offset = python->first_instruction ? instruction - code - python->first_instruction : 2 * instruction;
    size_t before = text->used;
    add_byte(text, 0);
    add_file_name(text, trainquake_word_at(code + python->file_name));
    add_byte(text, ':');
    add_number(text, python->line_at(code, (int)offset));
    if (text->used == text->room) {
      text->used = before;
      return;
    }
  }
}
