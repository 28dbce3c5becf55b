/* usage: static_spoiler WAY FILE. No preloaded library gets into it. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **words) {
  if (!strcmp(words[1], "unlink")) return unlink(words[2]);
  if (!strcmp(words[1], "openat2")) return syscall(437, AT_FDCWD, words[2], (long[]){O_WRONLY | O_TRUNC, 0, 0}, 24) < 0;
  if (!strcmp(words[1], "io_uring")) return syscall(425, 1, (char[120]){0}) < 0;
  return fputs("new", fopen(words[2], words[1])) < 0;
}
