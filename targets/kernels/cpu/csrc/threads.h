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
constexpr int SPINS_BEFORE_YIELD = 20000;  // some tenths of a millisecond

struct alignas(64) Counter {
    Int value;
};

struct Team {
    Counter finished;             // items, over all phases
    Counter claims[MAX_THREADS];  // for each thread's range: (phase << 32) + the items taken in it
};

// One thread of a team. All of them make the same calls of `share`, in the same order.
struct Worker {
    Team& team;
    int index;
    int count;
    Int phase = 0;
    Int items_so_far = 0;

    // Returns once the team has called `body` for every item. A thread goes through a range of its
    // own, so that it reads weights in one stream, and then helps the others. It waits for items
    // and not for threads, so one that is slow to wake holds nobody up.
    template <class Body>
    void share(Int items, Body body) {
        phase++;
        items_so_far += items;
        for (int turn = 0; turn < count && !done(); turn++) {
            int owner = (index + turn) % count;
            Int first = divide_up(items * owner, count);
            Int size = divide_up(items * (owner + 1), count) - first;
            Int finished = 0;
            for (Int item; (item = claim(owner, size)) < size; finished++) body(first + item);
            if (finished) __atomic_fetch_add(&team.finished.value, finished, __ATOMIC_RELEASE);
        }
        for (Int spins = 0; !done(); spins++) {
            if (spins < SPINS_BEFORE_YIELD) relax();
            else sched_yield();
        }
    }

    bool done() const {
        return __atomic_load_n(&team.finished.value, __ATOMIC_ACQUIRE) >= items_so_far;
    }

    // The next item of a thread's range: `size` or more if none is left, or the phase is over.
    Int claim(int owner, Int size) {
        Int* claims = &team.claims[owner].value;
        Int seen = __atomic_load_n(claims, __ATOMIC_RELAXED);
        while (true) {
            Int item = larger(0, seen - (phase << 32));
            if (item >= size) return item;
            Int next = (phase << 32) + item + 1;
            if (__atomic_compare_exchange_n(claims, &seen, next, true, __ATOMIC_RELAXED,
                                            __ATOMIC_RELAXED))
                return item;
        }
    }
};

// Calls `body(worker)` on at most `threads` threads.
template <class Body>
static void in_parallel(Int threads, Body body) {
    threads = smaller(threads, MAX_THREADS);
    Team team;
    team.finished.value = 0;
    for (int index = 0; index < threads; index++) team.claims[index].value = 0;
    bool alone = threads == 1 || !runtime.parallel;
    auto run = [&] {
        Worker worker{team, alone ? 0 : runtime.thread_number(),
                      alone ? 1 : runtime.thread_count()};
        body(worker);
    };
    if (alone) run();
    else runtime.parallel([](void* call) { (*(decltype(run)*)call)(); }, &run, threads, 0);
}
