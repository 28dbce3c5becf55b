/* Only in a library that is built with sanitizers. Its host is an ordinary program, which may have no variables. */
__attribute__((visibility("default"))) const char *__asan_default_options(void) {
  return "verify_asan_link_order=0:detect_leaks=0";
}
