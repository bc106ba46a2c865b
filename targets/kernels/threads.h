// Runs the kernel on the threads of the OpenMP runtime that torch has loaded. A second pool would
// compete with those threads, which spin between torch's operators.
#pragma once

#include <sched.h>

#include "vectors.h"

struct Runtime {
    void (*parallel)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
    int (*thread_number)();
    int (*thread_count)();
};

static Runtime runtime;  // without one, the calling thread does all the work

constexpr int MAX_THREADS = 256;
constexpr int SPINS_BEFORE_YIELD = 2000;

struct alignas(64) Counter {
    Int value;
};

struct Team {
    Counter arrivals;
    Counter taken[2][MAX_THREADS];  // of each thread's items, in even and odd phases
};

// One thread of a team. All of them make the same calls of `share`, in the same order.
struct Worker {
    Team& team;
    int index;
    int count;
    Int phase = 0;

    // Returns once the team has called `body` for every item. A thread goes through a range of its
    // own, so that it reads weights in one stream, and then helps the others.
    template <class Body>
    void share(Int items, Body body) {
        for (int turn = 0; turn < count; turn++) {
            int owner = (index + turn) % count;
            Int first = items * owner / count;
            Int size = items * (owner + 1) / count - first;
            Int* taken = &team.taken[phase % 2][owner].value;
            if (turn > 0 && size < 2) continue;
            while (__atomic_load_n(taken, __ATOMIC_RELAXED) < size) {
                Int item = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED);
                if (item < size) body(first + item);
            }
        }
        finish_phase();
    }

    void finish_phase() {
        phase++;
        __atomic_store_n(&team.taken[phase % 2][index].value, 0, __ATOMIC_RELAXED);
        Int* arrivals = &team.arrivals.value;
        __atomic_fetch_add(arrivals, 1, __ATOMIC_RELEASE);
        for (Int spins = 0; __atomic_load_n(arrivals, __ATOMIC_ACQUIRE) < phase * count; spins++) {
            if (spins < SPINS_BEFORE_YIELD) relax();
            else sched_yield();
        }
    }
};

// Calls `body(worker)` on at most `threads` threads.
template <class Body>
static void in_parallel(Int threads, Body body) {
    threads = smaller(threads, MAX_THREADS);
    Team team;
    team.arrivals.value = 0;
    for (int index = 0; index < threads; index++) team.taken[0][index].value = 0;
    bool alone = threads == 1 || !runtime.parallel;
    auto run = [&] {
        Worker worker{team, alone ? 0 : runtime.thread_number(), alone ? 1 : runtime.thread_count()};
        body(worker);
    };
    if (alone) run();
    else runtime.parallel([](void* call) { (*(decltype(run)*)call)(); }, &run, threads, 0);
}
