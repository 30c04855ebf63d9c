// The thread pool. Tasks are claimed, never assigned, and the caller waits only for workers that joined in:
// a worker that is asleep, or has lost its core to another process, holds nobody up.
#include "threads.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>

#include <atomic>
#include <cstdio>

namespace {

constexpr int MAX_THREADS = 256;
constexpr double WORKER_SPIN = 300e-6;  // seconds: outlasts the Python between two kernels
constexpr double CALLER_SPIN = 100e-6;  // outlasts most tasks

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

// A place to wait for a condition on atomics: first by spinning, then asleep.
class alignas(CACHE_LINE) Bell {
  public:
    template <class Ready> void wait(double spin, Ready ready) {
        if (ready()) return;
        for (double until = now() + spin; now() < until;)
            for (int i = 0; i < 32; i++, relax())
                if (ready()) return;
        pthread_mutex_lock(&mutex);
        sleepers++;
        while (!ready()) pthread_cond_wait(&rung, &mutex);
        sleepers--;
        pthread_mutex_unlock(&mutex);
    }
    void ring() {
        if (!sleepers) return;
        pthread_mutex_lock(&mutex);
        pthread_mutex_unlock(&mutex);
        pthread_cond_broadcast(&rung);
    }

  private:
    std::atomic<int> sleepers{0};
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t rung = PTHREAD_COND_INITIALIZER;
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

struct alignas(CACHE_LINE) Share {
    std::atomic<int64_t> next{0};
    int64_t end = 0;
};

struct Team {
    std::atomic<bool> taken{false};  // by a caller; a second one works alone
    int threads = 1;
    void (*run)(void*, int64_t) = nullptr;
    void* body = nullptr;
    alignas(CACHE_LINE) std::atomic<uint64_t> job{0};  // odd while workers may join
    std::atomic<int> inside{0};
    Bell opened, emptied;
    Share shares[MAX_THREADS];

    // A thread's own share first, and then what is left of the others'.
    void drain(int self) {
        for (int i = 0; i < threads; i++) {
            Share& share = shares[(self + i) % threads];
            for (int64_t task; share.next < share.end && (task = share.next++) < share.end;) run(body, task);
        }
    }
} team;

void* work(void* self) {
    FlushToZero flush;
    for (uint64_t job = 0;;) {
        team.opened.wait(WORKER_SPIN, [&] { return team.job != job; });
        job = team.job;
        if (job % 2 == 0) continue;
        team.inside++;
        if (team.job == job) team.drain((intptr_t)self);
        if (--team.inside == 0) team.emptied.ring();
    }
}

}  // namespace

void run_tasks(int64_t count, bool shared, void (*run)(void*, int64_t), void* body) {
    FlushToZero flush;
    if (!shared || count < 2 || team.taken.exchange(true)) {
        for (int64_t task = 0; task < count; task++) run(body, task);
        return;
    }
    team.run = run;
    team.body = body;
    for (int i = 0; i < team.threads; i++) {
        team.shares[i].next.store(count * i / team.threads, std::memory_order_relaxed);
        team.shares[i].end = count * (i + 1) / team.threads;
    }
    team.job++;
    team.opened.ring();
    team.drain(0);
    team.job++;
    team.emptied.wait(CALLER_SPIN, [] { return team.inside == 0; });
    team.taken = false;
}

// Called once, before any kernel. Returns the number of threads that the system granted, the caller included.
EXPORT int64_t start_threads(int64_t wanted) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // signals are for Python's main thread
    for (pthread_t thread; team.threads < lesser<int64_t>(wanted, MAX_THREADS); team.threads++)
        if (pthread_create(&thread, nullptr, work, (void*)(intptr_t)team.threads)) break;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return team.threads;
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
