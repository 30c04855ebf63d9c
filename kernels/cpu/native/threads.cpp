// A work-stealing thread pool. The caller waits only for the workers that joined a job, so a worker that is asleep, or
// has lost its core to another process, delays nothing.
#include "threads.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>

#include <atomic>
#include <cstdio>

namespace {

constexpr int MAX_THREADS = 256;
// A worker spins for this many seconds, which is longer than the Python code between two kernels takes.
constexpr double WORKER_SPIN = 300e-6;
// The caller spins for this many seconds, which is longer than most tasks take.
constexpr double CALLER_SPIN = 100e-6;

double now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

INLINE void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// Waits for a condition on atomics. It spins first, and then sleeps on a condition variable.
class alignas(CACHE_LINE) Waiter {
  public:
    template <class Ready> void wait(double spin, Ready ready) {
        if (ready()) return;
        for (double until = now() + spin; now() < until;)
            for (int i = 0; i < 32; i++, relax())
                if (ready()) return;
        pthread_mutex_lock(&mutex);
        sleepers++;
        while (!ready()) pthread_cond_wait(&notified, &mutex);
        sleepers--;
        pthread_mutex_unlock(&mutex);
    }
    void notify() {
        if (!sleepers) return;
        pthread_mutex_lock(&mutex);
        pthread_mutex_unlock(&mutex);
        pthread_cond_broadcast(&notified);
    }

  private:
    std::atomic<int> sleepers{0};
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t notified = PTHREAD_COND_INITIALIZER;
};

// A decayed state is full of subnormal numbers, on which some x86 processors are a hundred times slower.
struct FlushToZero {
#if defined(__x86_64__)
    unsigned before = __builtin_ia32_stmxcsr();
    FlushToZero() { __builtin_ia32_ldmxcsr(before | 0x8000); }
    ~FlushToZero() { __builtin_ia32_ldmxcsr(before); }
#else
    FlushToZero() {}
#endif
};

struct alignas(CACHE_LINE) TaskRange {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
};

struct ThreadPool {
    // This is true while a caller is using the pool. A second caller runs its tasks itself.
    std::atomic<bool> taken{false};
    int threads = 1;
    void (*run)(void*, int64_t) = nullptr;
    void* body = nullptr;
    // This counter is odd while workers may join the current job.
    alignas(CACHE_LINE) std::atomic<uint64_t> job{0};
    std::atomic<int> inside{0};
    Waiter opened, emptied;
    TaskRange ranges[MAX_THREADS];

    // Runs the thread's own range of tasks, and then steals what is left of the other ranges.
    void drain(int self) {
        for (int i = 0; i < threads; i++) {
            TaskRange& range = ranges[(self + i) % threads];
            for (int64_t task; range.next < range.end && (task = range.next++) < range.end;) run(body, task);
        }
    }
} pool;

void* work(void* self) {
    FlushToZero flush;
    for (uint64_t job = 0;;) {
        pool.opened.wait(WORKER_SPIN, [&] { return pool.job != job; });
        job = pool.job;
        if (job % 2 == 0) continue;
        pool.inside++;
        if (pool.job == job) pool.drain((intptr_t)self);
        if (--pool.inside == 0) pool.emptied.notify();
    }
}

}  // namespace

void run_tasks(int64_t count, bool shared, void (*run)(void*, int64_t), void* body) {
    FlushToZero flush;
    if (!shared || count < 2 || pool.taken.exchange(true)) {
        for (int64_t task = 0; task < count; task++) run(body, task);
        return;
    }
    pool.run = run;
    pool.body = body;
    for (int i = 0; i < pool.threads; i++) {
        pool.ranges[i].next.store(count * i / pool.threads, std::memory_order_relaxed);
        pool.ranges[i].end = count * (i + 1) / pool.threads;
    }
    pool.job++;
    pool.opened.notify();
    pool.drain(0);
    pool.job++;
    pool.emptied.wait(CALLER_SPIN, [] { return pool.inside == 0; });
    pool.taken = false;
}

// Called once, before any kernel. Returns the number of threads that the system granted, the caller included.
EXPORT int64_t start_threads(int64_t wanted) {
    sigset_t all, before;
    sigfillset(&all);
    // Workers inherit this mask, so that signals go to Python's main thread.
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.threads < lesser<int64_t>(wanted, MAX_THREADS); pool.threads++)
        if (pthread_create(&thread, nullptr, work, (void*)(intptr_t)pool.threads)) break;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return pool.threads;
}

void Scratch::grow(size_t bytes) {
    free(data);
    size = ceil_div(bytes, CACHE_LINE) * CACHE_LINE;
    data = aligned_alloc(CACHE_LINE, size);
    if (!data) {
        fprintf(stderr, "The CPU kernels cannot get %zu bytes of working memory.\n", size);
        abort();
    }
    memset(data, 0, size);
}
