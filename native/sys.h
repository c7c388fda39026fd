/* System calls without libc. Starting even a static glibc costs four times the exec itself, so init
 * takes only types and constants from it. A call returns its result or -errno. */
#ifndef JAILER_SYS_H
#define JAILER_SYS_H

#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>

/* Newer than the headers of some build hosts. These numbers are the same on every architecture. */
#ifndef SYS_open_tree
#define SYS_open_tree 428
#define SYS_move_mount 429
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_clone3
#define SYS_clone3 435
#endif
#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#ifndef SYS_openat2
#define SYS_openat2 437
#endif
#ifndef SYS_mount_setattr
#define SYS_mount_setattr 442
#endif
#ifndef SYS_landlock_create_ruleset
#define SYS_landlock_create_ruleset 444
#define SYS_landlock_add_rule 445
#define SYS_landlock_restrict_self 446
#endif

static inline long raw_call(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#else
#error "jailer runs on x86-64 and arm64"
#endif
}

#define PAD_CALL(number, a, b, c, d, e, f, ...) \
    raw_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define sys(...) PAD_CALL(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)

/* A clone whose child exits before it touches any memory, so that it can share its parent's stack. */
static inline long clone_and_exit(long flags)
{
#if defined(__x86_64__)
    long result = SYS_clone;
    __asm__ volatile("syscall\n test %%rax, %%rax\n jnz 1f\n xor %%edi, %%edi\n mov %3, %%eax\n syscall\n1:"
                     : "+a"(result)
                     : "D"(flags), "S"(0L), "i"(SYS_exit)
                     : "rcx", "r11", "memory", "cc");
    return result;
#else
    register long x8 __asm__("x8") = SYS_clone, x0 __asm__("x0") = flags, x1 __asm__("x1") = 0;
    __asm__ volatile("svc 0\n cbnz x0, 1f\n mov x8, %3\n svc 0\n1:"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "i"(SYS_exit)
                     : "memory");
    return x0;
#endif
}

static inline _Noreturn void sys_exit(int status)
{
    for (;;)
        sys(SYS_exit_group, status);
}

/* CLOCK_MONOTONIC, in nanoseconds. */
static inline int64_t now(void)
{
    struct timespec time = {0};
    sys(SYS_clock_gettime, CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

#endif
