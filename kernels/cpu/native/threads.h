// A parallel loop over all cores.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "simd.h"

void run_tasks(int64_t count, bool shared, void (*run)(void* body, int64_t task), void* body);

// Calls `body(task)` for each task below `count`. A thread mostly gets consecutive tasks, so it may prefetch the next.
// If `shared` is false, the caller runs them all, which is faster for a microsecond or two of work.
template <class Body> void parallel(int64_t count, bool shared, Body body) {
    run_tasks(count, shared, [](void* body, int64_t task) { (*static_cast<Body*>(body))(task); }, &body);
}

// Aligned memory that one thread keeps between calls. It is zeroed whenever it grows.
class Scratch {
  public:
    template <class T> T* get(size_t count) {
        if (count * sizeof(T) > size) grow(count * sizeof(T));
        return static_cast<T*>(data);
    }
    ~Scratch() { free(data); }

  private:
    void grow(size_t bytes);
    void* data = nullptr;
    size_t size = 0;
};
