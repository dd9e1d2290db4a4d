// Stands in for mlx-c's error.cpp, whose default handler exits the process and which reads each
// exception's text as a printf format. mlx-c passes no format arguments, so the text is kept as it is.
#include <stdio.h>

static _Thread_local char last_error[4096];

void _mlx_error(const char* file, int line, const char* message, ...) {
  (void)file;
  (void)line;
  snprintf(last_error, sizeof last_error, "%s", message);
}

// The text of this thread's latest failed call.
const char* ort_mlx_last_error(void) {
  return last_error;
}
