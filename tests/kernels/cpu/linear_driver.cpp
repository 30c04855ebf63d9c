// Runs `pack`, `linear` and `embed` on the cases that test_arm.py sends, since
// no Arm build of Python is at hand.
#include <cstdio>

#include "linear.cpp"
#include "pack.cpp"
#include "threads.cpp"

// Reads a buffer that follows its size. An empty one is null.
template <class T> T *receive() {
  int64_t size = 0;
  if (!fread(&size, sizeof size, 1, stdin) || !size)
    return nullptr;
  void *data = malloc(size);
  return fread(data, size, 1, stdin) ? (T *)data : nullptr;
}

int main() {
  while (Matrix *matrix = receive<Matrix>()) {
    matrix->data = receive<char>();
    matrix->scales = receive<Float16>();
    matrix->zeros = receive<uint8_t>();
    BlockLayout *layout = receive<BlockLayout>();
    const int8_t *table = receive<int8_t>();
    if (layout)
      layout->table = table;
    matrix->layout = layout;
    const float *x = receive<float>();
    float *out =
        (float *)malloc(16 * (matrix->rows + matrix->columns) * sizeof(float));
    pack(*matrix);
    for (const int64_t *tokens = receive<int64_t>(); *tokens; tokens++) {
      linear(*matrix, x, *tokens, nullptr, 0, PLAIN, out);
      fwrite(out, sizeof(float), *tokens * matrix->rows, stdout);
    }
    const int32_t last_row = matrix->rows - 1;
    embed(*matrix, &last_row, 1, out);
    fwrite(out, sizeof(float), matrix->columns, stdout);
  }
  // Every float16 goes through both conversions, and so does the midpoint to
  // its successor.
  for (uint32_t first = 0; first < 1 << 16; first += LANES) {
    Float16 halves[LANES + 1];
    for (int lane = 0; lane <= LANES; lane++)
      halves[lane] = Float16(first + lane);
    const Floats exact = load(halves), middle = (exact + load(halves + 1)) / 2;
    store(halves, middle);
    const Floats results[] = {exact, load(halves)};
    fwrite(results, sizeof results, 1, stdout);
  }
}
