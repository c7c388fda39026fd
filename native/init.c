/* The main function of the launcher and of init, and init's event loop. init.h has a diagram. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "init.h"

/* Leftovers are the pipes and seccomp listeners of processes that outlived their command. */
enum { CONTROL, CALLER, CHILDREN, FIRST_LEFTOVER };
static struct pollfd watched[FIRST_LEFTOVER + MAX_LEFTOVERS];
static bool is_listener[FIRST_LEFTOVER + MAX_LEFTOVERS];
static int watched_count;

static struct {
    long fd;
    size_t size;
    char text[32];
} last_words;

static int deferred = -1;
static bool is_deferred_due;

static long watch(long fd)
{
    if (fd >= 0)
        watched[watched_count++] = (struct pollfd){.fd = (int)fd, .events = POLLIN};
    return fd;
}

static long adopt(long fd, bool listener)
{
    if (watched_count == FIRST_LEFTOVER + MAX_LEFTOVERS)
        return -EMFILE;
    is_listener[watched_count] = listener;
    long result = sys(SYS_fcntl, fd, F_SETFL, O_NONBLOCK);
    return result < 0 ? result : watch(sys(SYS_fcntl, fd, F_DUPFD_CLOEXEC, 0));
}

long op_drain(const struct step *step)
{
    return adopt(step->value[0], false);
}

long watch_listener(long fd)
{
    return adopt(fd, true);
}

long op_refuse(const struct step *step)
{
    return watch_listener(step->value[0]);
}

long op_at_exit(const struct step *step)
{
    if (step->size[1] == 0 || step->size[1] > sizeof last_words.text)
        return -EINVAL;
    last_words.fd = step->value[0];
    last_words.size = step->size[1];
    __builtin_memcpy(last_words.text, (const char *)step->value[1], step->size[1]);
    return 0;
}

long op_defer(const struct step *step)
{
    (void)step;
    if (deferred >= 0)
        sys(SYS_close, deferred);
    deferred = slots[0];
    slots[0] = -1;
    return 0;
}

long op_hurry(const struct step *step)
{
    (void)step;
    is_deferred_due = deferred >= 0;
    return 0;
}

/* The caller wrote the whole program before it sent the socket, so this does not block. */
static bool run_deferred(void)
{
    if (deferred < 0 || (!is_deferred_due && has_children()))
        return true;
    slots[0] = deferred;
    deferred = -1;
    is_deferred_due = false;
    if (program_receive(slots[0]) < 0)
        return false;
    program_run();
    return true;
}

/* Ignored signals survive an exec, and a Python caller ignores some. */
static long reset_signals(void)
{
    const uint64_t children = (uint64_t)1 << (SIGCHLD - 1);
    for (int number = 1; number <= 64; number++)
        set_disposition(number, SIG_DFL);
    sys(SYS_rt_sigprocmask, SIG_SETMASK, &children, NULL, sizeof children);
    return sys(SYS_signalfd4, -1, &children, sizeof children, SFD_CLOEXEC | SFD_NONBLOCK);
}

/* This function and the next return false once the descriptor has ended and can be closed. */
static bool discard_output(const struct pollfd *pipe)
{
    static char sink[65536];
    long got = sys(SYS_read, pipe->fd, sink, sizeof sink);
    return got > 0 || got == -EAGAIN;
}

static bool answer_call(const struct pollfd *listener)
{
    if (listener->revents & POLLIN)
        refuse_call(listener->fd);
    return listener->revents & POLLIN;
}

static void tend_leftovers(void)
{
    for (int i = watched_count - 1; i >= FIRST_LEFTOVER; i--) {
        if (!watched[i].revents || (is_listener[i] ? answer_call(&watched[i]) : discard_output(&watched[i])))
            continue;
        sys(SYS_close, watched[i].fd);
        watched[i] = watched[--watched_count];
        is_listener[i] = is_listener[watched_count];
    }
}

static void serve(void)
{
    for (;;) {
        long ready = sys(SYS_ppoll, watched, watched_count);
        if (ready == -EINTR)
            continue;
        if (ready < 0 || watched[CALLER].revents)
            return;
        if (watched[CHILDREN].revents) {
            struct signalfd_siginfo signal;
            sys(SYS_read, watched[CHILDREN].fd, &signal, sizeof signal);
            reap(WNOHANG | WUNTRACED);
        }
        tend_leftovers();
        if (watched[CONTROL].revents) {
            if (program_receive(CONTROL_FD) < 0)
                return;
            program_run();
        }
        if (!run_deferred())
            return;
    }
}

static void follow_plan(void)
{
    fill_slot(0, (int)sys(SYS_fcntl, CONTROL_FD, F_DUPFD_CLOEXEC, 0));
    /* Commands may already be queued on the socket. Exit, so that none starts in a half-built jail. */
    if (slots[0] < 0 || program_receive(CONTROL_FD) < 0 || !program_run())
        sys_exit(125);
}

int main(void)
{
    keep_only(CONTROL_FD);
    slots[0] = -1;
    watch(CONTROL_FD);

    /* A pidfd follows the caller's process; PDEATHSIG would follow the thread that started us. */
    long caller = sys(SYS_getppid);
    if (watch(sys(SYS_pidfd_open, caller)) < 0 || sys(SYS_getppid) != caller || watch(reset_signals()) < 0)
        sys_exit(125);

    follow_plan();
    if (is_lasting()) {
        serve_launches(watched[CALLER].fd);
        follow_plan();
    }
    if (sys(SYS_getpid) != 1)
        sys_exit(0); /* the launcher */

    serve();
    if (last_words.size) {
        sys(SYS_kill, -1, SIGKILL);
        sys(SYS_write, last_words.fd, last_words.text, last_words.size);
    }
    sys_exit(0); /* when PID 1 exits, the kernel kills every other process in the namespace */
}
