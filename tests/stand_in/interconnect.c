/* The links between chips: an XLA custom call that exchanges buffers through shared files.
 *
 * It is C because it runs on XLA's threads, while torch_xla may hold Python's lock.
 */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static int devices, outboxes[256];
static atomic_long *arrivals;

void connect_chips(const char *folder, int count) {
  char path[4096];
  devices = count;
  for (int device = 0; device <= count; device++) {
    snprintf(path, sizeof path, "%s/%d", folder, device);
    outboxes[device] = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  }
  /* The file after the last outbox holds the barrier's counter. */
  if (ftruncate(outboxes[count], sizeof *arrivals)) abort();
  arrivals = mmap(0, sizeof *arrivals, PROT_READ | PROT_WRITE, MAP_SHARED, outboxes[count], 0);
}

/* As on a TPU, a device that never comes is waited for without end. */
void meet(int weight) {
  long everyone = (atomic_fetch_add(arrivals, weight) / devices + 1) * devices;
  for (int pause = 20; atomic_load(arrivals) < everyone; pause += pause < 2000 ? 20 : 0)
    usleep(pause);
}

/* The operands are the data and this device's ordinal. `options` is "BYTES STRIDE": from each
 * device come BYTES, taken at STRIDE times our ordinal. So a stride of 0 is an all-gather. */
void exchange(char *out, void **operands, const char *options, size_t length, void *status) {
  long bytes, stride, own = *(int *)operands[1];
  sscanf(options, "%ld %ld", &bytes, &stride);
  long sent = stride ? stride * devices : bytes;
  if (pwrite(outboxes[own], operands[0], sent, 0) != sent) abort();
  meet(1);
  for (int device = 0; device < devices; device++)
    if (pread(outboxes[device], out + device * bytes, bytes, own * stride) != bytes) abort();
  meet(1);
}
