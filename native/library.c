/* The shared library with which the fork server forks itself into a jail and confines that fork.
 *
 * Only a child can be in another PID namespace, and only a process inside the jail's user namespace may
 * ask for that. So a helper enters the jail, forks, and then waits for that fork. The helper shares the
 * server's memory, so the interpreter is copied once for each job.
 *
 * The library takes four functions from whichever libc the Python has, so it loads in any image. */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <linux/sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "init.h"

#define EXPORTED __attribute__((visibility("default")))
EXPORTED int jailer_obey(int socket);
EXPORTED int jailer_fork_into_jail(int channel);

EXPORTED int clone(int (*function)(void *), void *stack, int flags, void *argument, ...);
EXPORTED int fork(void); /* libc's, which runs the handlers that libraries have registered */
EXPORTED int _setjmp(long *place) __attribute__((returns_twice));
EXPORTED _Noreturn void _longjmp(long *place, int value);

enum { GONE, WAITING_FOR_FORK, STARTING }; /* the kernel writes GONE as the helper exits */

static struct helper {
    _Alignas(16) char stack[1 << 18];
    struct helper *next;
    int state, socket;
    long server[64]; /* a jmp_buf */
} *helpers;

/* Closes everything but stdio, and runs the program that arrives on the socket. Returns 0 on success. */
int jailer_obey(int socket)
{
    keep_only(socket);
    slots[0] = (int)sys(SYS_dup, CONTROL_FD); /* a program closes its slots, and the socket must stay */
    return slots[0] < 0 || program_receive(CONTROL_FD) < 0 || !program_run();
}

static int run_helper(void *argument)
{
    struct helper *helper = argument;
    struct record exited = {.kind = RECORD_EXITED};

    set_disposition(SIGCHLD, SIG_DFL);
    int child = jailer_obey(helper->socket) == 0 ? fork() : -1;
    if (child == 0)
        _longjmp(helper->server, 1); /* to its copy of the server's stack */
    if (child < 0)
        sys_exit(1);
    /* The server runs on from here, so the helper may touch nothing but its own stack. */
    __atomic_store_n(&helper->state, WAITING_FOR_FORK, __ATOMIC_RELEASE);
    sys(SYS_futex, &helper->state, FUTEX_WAKE, 1);
    if (sys(SYS_wait4, child, &exited.status, 0) == child) {
        exited.ended = now();
        sys(SYS_write, CONTROL_FD, &exited, sizeof exited);
    }
    sys_exit(0);
}

static struct helper *unused_helper(void)
{
    struct helper *helper = helpers;
    while (helper && __atomic_load_n(&helper->state, __ATOMIC_ACQUIRE) != GONE)
        helper = helper->next;
    if (!helper && (helper = allocate(sizeof *helper, MAP_PRIVATE))) {
        helper->next = helpers;
        helpers = helper;
    }
    return helper;
}

static int fork_through_helper(int socket)
{
    static uint64_t mask;
    const uint64_t all = ~(uint64_t)0;
    struct helper *volatile helper = unused_helper();

    if (!helper)
        return 1;
    sys(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, sizeof mask); /* no handler may run in the helper */
    if (_setjmp(helper->server)) {
        sys(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
        return 0;
    }
    helper->socket = socket;
    helper->state = STARTING;
    int flags = CLONE_VM | CLONE_CHILD_CLEARTID | SIGCHLD;
    if (clone(run_helper, helper->stack + sizeof helper->stack, flags, helper, NULL, NULL, &helper->state) < 0)
        helper->state = GONE;
    while (__atomic_load_n(&helper->state, __ATOMIC_ACQUIRE) == STARTING)
        sys(SYS_futex, &helper->state, FUTEX_WAIT, STARTING, NULL);
    sys(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
    return 1;
}

/* Receives a socket, on which the steps that enter a jail arrive. Returns 0 in the fork, which has that
 * socket at CONTROL_FD, 1 in the server, and -1 once the channel has closed. If no fork could be made, the
 * caller sees the socket close. */
int jailer_fork_into_jail(int channel)
{
    int fds[MAX_FDS], count;
    char byte;

    if (channel_receive(channel, &byte, 1, fds, &count, 0) != 1 || count != 1)
        return -1;
    if (fork_through_helper(fds[0]) == 0)
        return 0;
    sys(SYS_close, fds[0]);
    return 1;
}
