// Loops that run a CPU at its limits. Each thread times itself by the processor time that it was given, so that
// other processes on the machine do not lower the result. `seconds` gets that time and the wall's, for each part.
#include <stdint.h>
#include <string.h>
#include <time.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
// Enough independent sums to hide the latency of every multiply-add unit, and few enough to stay in registers.
#if defined(__AVX512F__) || defined(__aarch64__)
#define SUMS 24
#else
#define SUMS 12
#endif

typedef float Vector __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t Bits __attribute__((vector_size(VECTOR_BYTES)));
enum Pattern { MULTIPLY_ADD, READ, COPY, ADD, LIBC_COPY, LIBC_FILL };

static double now(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int64_t multiply_add(Vector* data, int64_t repeats) {
  Vector sums[SUMS], scale = data[SUMS], shift = data[SUMS + 1];
  for (int i = 0; i < SUMS; i++) sums[i] = data[i];
  for (int64_t repeat = 0; repeat < repeats; repeat++) {
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * scale + shift;
  }
  for (int i = 0; i < SUMS; i++) data[i] = sums[i];
  return repeats * SUMS * (VECTOR_BYTES / 4) * 2;
}

// One pass over `count` vectors. Several streams at once keep more misses in flight than one can.
static int64_t pass(int pattern, Bits* __restrict data, int64_t count) {
  int64_t part = count / 12;
  if (pattern == READ) {
    Bits seen[6] = {};
    for (int64_t i = 0; i < 2 * part; i++)
      for (int stream = 0; stream < 6; stream++) seen[stream] |= data[2 * part * stream + i];
    data[0] = seen[0] | seen[1] | seen[2] | seen[3] | seen[4] | seen[5];
  } else if (pattern == COPY) {
    for (int64_t i = 0; i < 2 * part; i++)
      for (int stream = 0; stream < 3; stream++) data[2 * part * (stream + 3) + i] = ~data[2 * part * stream + i];
  } else if (pattern == ADD) {
    for (int64_t i = 0; i < 4 * part; i++) data[8 * part + i] = data[i] + data[4 * part + i];
  } else if (pattern == LIBC_COPY) {
    memcpy(data + 6 * part, data, 6 * part * VECTOR_BYTES);
  } else {
    memset(data, 1, 12 * part * VECTOR_BYTES);
  }
  asm volatile("" ::: "memory");
  return 12 * part * VECTOR_BYTES;
}

// Gives each of `parts` threads `bytes` of `data`. `work` gets the operations that each did, or the bytes it moved.
extern "C" void calibrate(int pattern, uint8_t* data, int64_t bytes, int64_t repeats, int parts, double* work,
                          double* seconds) {
#pragma omp parallel for num_threads(parts) schedule(static, 1)
  for (int part = 0; part < parts; part++) {
    uint8_t* own = data + part * bytes;
    double wall = now(CLOCK_MONOTONIC), start = now(CLOCK_THREAD_CPUTIME_ID);
    int64_t done = 0;
    if (pattern == MULTIPLY_ADD) done = multiply_add((Vector*)own, repeats);
    else for (int64_t repeat = 0; repeat < repeats; repeat++) done += pass(pattern, (Bits*)own, bytes / VECTOR_BYTES);
    seconds[2 * part] = now(CLOCK_THREAD_CPUTIME_ID) - start;
    seconds[2 * part + 1] = now(CLOCK_MONOTONIC) - wall;
    work[part] = done;
  }
}
