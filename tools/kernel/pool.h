/* The thread pool. A job is a count of units, which threads claim in shrinking runs, so that a slow or busy core
 * simply takes fewer. The caller works too, and waits only for runs that were claimed. */

enum {
    MAX_THREADS = 256,
    SPIN_NS = 200000,       /* covers the Python between two operations, but not a wait for the disk */
    WORTH_SHARING = 200000, /* a job of fewer multiply-adds is over before a second thread could help */
    ANY = 1 << 30,          /* no limit on a run */
};

typedef void task(const void *job, size_t begin, size_t end, int worker);

typedef struct {
    /* The longest run allowed << 32 | the units not yet claimed. A claim needs nothing but this word, and the
     * job cannot end before its claims do, so the fields below are safe to read after claiming. */
    _Atomic uint64_t unclaimed;
    _Atomic size_t unfinished;
    task *run;
    const void *job;
    size_t units;

    atomic_int sleepers, caller_sleeps, stopping, started;
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    int threads; /* the caller included */
    pid_t owner;
    pthread_t workers[MAX_THREADS];
} pool;

static int has_work(pool *p) { return (uint32_t)p->unclaimed || p->stopping; }
static int is_finished(pool *p) { return !p->unfinished; }

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
}

ALWAYS_INLINE void relax(void) {
#if defined(WITH_NEON)
    __asm__ volatile("isb"); /* `yield` takes no time at all on most cores */
#elif defined(WITH_X86)
    __asm__ volatile("pause");
#endif
}

/* Spin briefly, then sleep. Whoever makes `ready` true looks at `sleepers` afterwards, so no wake-up is lost. */
static void wait_until(pool *p, int (*ready)(pool *), pthread_cond_t *signal, atomic_int *sleepers) {
    if (ready(p)) return;
    for (int64_t deadline = now_ns() + SPIN_NS; now_ns() < deadline;)
        for (int i = 0; i < 32; i++) {
            if (ready(p)) return;
            relax();
        }
    pthread_mutex_lock(&p->lock);
    ++*sleepers;
    while (!ready(p)) pthread_cond_wait(signal, &p->lock);
    --*sleepers;
    pthread_mutex_unlock(&p->lock);
}

static void wake(pool *p, pthread_cond_t *signal, atomic_int *sleepers) {
    if (!*sleepers) return;
    pthread_mutex_lock(&p->lock); /* a sleeper that has counted itself is inside its wait once we hold this */
    pthread_mutex_unlock(&p->lock);
    pthread_cond_broadcast(signal);
}

static void claim_and_run(pool *p, int worker) {
    for (uint64_t word = p->unclaimed; (uint32_t)word;) {
        size_t left = (uint32_t)word, n = least(ceil_div(left, 2 * (size_t)p->threads), word >> 32);
        if (!atomic_compare_exchange_weak(&p->unclaimed, &word, word - n)) continue;
        p->run(p->job, p->units - left, p->units - left + n, worker);
        if (atomic_fetch_sub(&p->unfinished, n) == n) wake(p, &p->finished, &p->caller_sleeps);
        word = p->unclaimed;
    }
}

static void *work(void *argument) {
    pool *p = argument;
    int worker = ++p->started;
    while (!p->stopping) {
        wait_until(p, has_work, &p->posted, &p->sleepers);
        claim_and_run(p, worker);
    }
    return NULL;
}

/* Call `run` on every unit once, at most `longest` at a time. `cost` is the whole job's, in multiply-adds.
 * With no pool, this thread does it all. */
static void pool_run(pool *p, task *run, const void *job, size_t units, size_t longest, size_t cost) {
    if (!p || p->threads == 1 || units < 2 || units > UINT32_MAX || cost < WORTH_SHARING) {
        for (size_t begin = 0; begin < units; begin += longest) run(job, begin, least(begin + longest, units), 0);
        return;
    }
    p->run = run;
    p->job = job;
    p->units = units;
    p->unfinished = units;
    p->unclaimed = (uint64_t)longest << 32 | units;
    wake(p, &p->posted, &p->sleepers);
    claim_and_run(p, 0);
    wait_until(p, is_finished, &p->finished, &p->caller_sleeps);
}

/* `p` starts as zeros. If the system refuses a thread, p->threads says how many there are. */
static void pool_start(pool *p, int threads) {
    pthread_mutex_init(&p->lock, NULL);
    pthread_cond_init(&p->posted, NULL);
    pthread_cond_init(&p->finished, NULL);
    p->owner = getpid();
    sigset_t all, before; /* Ctrl-C belongs to Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (p->threads = 1; p->threads < threads && p->threads < MAX_THREADS; p->threads++)
        if (pthread_create(&p->workers[p->threads], NULL, work, p)) break;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void pool_stop(pool *p) {
    if (p->owner != getpid()) return; /* a forked child has no workers to join */
    p->stopping = 1;
    wake(p, &p->posted, &p->sleepers);
    for (int i = 1; i < p->threads; i++) pthread_join(p->workers[i], NULL);
    pthread_cond_destroy(&p->finished);
    pthread_cond_destroy(&p->posted);
    pthread_mutex_destroy(&p->lock);
}
