/* The main function of the launcher and of init, and init's event loop. init.h has a diagram. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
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

long op_refuse(const struct step *step)
{
    return adopt(step->value[0], true);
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

long op_detach(const struct step *step)
{
    int pidfd = -1, ends[2] = {-1, -1};
    long pid = sys(SYS_socketpair, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
    if (pid == 0)
        pid = fork_into(step->value[0] | CLONE_PARENT, step->value[1], &pidfd);
    if (pid < 0)
        return pid;
    if (pid > 0) /* init's first record may reach the caller before this one */
        report(slots[0], (struct record){.kind = RECORD_STARTED}, &pidfd, 1);
    program_share(step->value[2], pid > 0);
    sys(SYS_close, ends[pid == 0]);
    return ends[pid > 0];
}

/* Ignored signals survive an exec, and a Python caller ignores some. */
static long reset_signals(void)
{
    const uint64_t default_action[4] = {0}, children = (uint64_t)1 << (SIGCHLD - 1);
    for (int number = 1; number <= 64; number++)
        sys(SYS_rt_sigaction, number, default_action, NULL, sizeof children);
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

static bool refuse_call(const struct pollfd *listener)
{
    struct seccomp_notif call = {0};
    if (!(listener->revents & POLLIN))
        return false;
    if (sys(SYS_ioctl, listener->fd, SECCOMP_IOCTL_NOTIF_RECV, &call) == 0) {
        struct seccomp_notif_resp answer = {.id = call.id, .error = -EPERM};
        sys(SYS_ioctl, listener->fd, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
    return true;
}

static void tend_leftovers(void)
{
    for (int i = watched_count - 1; i >= FIRST_LEFTOVER; i--) {
        if (!watched[i].revents || (is_listener[i] ? refuse_call(&watched[i]) : discard_output(&watched[i])))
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
            reap(WNOHANG);
        }
        tend_leftovers();
        if (watched[CONTROL].revents) {
            if (program_receive(CONTROL_FD) < 0)
                return;
            program_run();
        }
    }
}

int main(void)
{
    keep_only(CONTROL_FD);
    watch(CONTROL_FD);

    /* A pidfd follows the caller's process; PDEATHSIG would follow the thread that started us. */
    long caller = sys(SYS_getppid);
    if (watch(sys(SYS_pidfd_open, caller)) < 0 || sys(SYS_getppid) != caller || watch(reset_signals()) < 0)
        sys_exit(125);

    slots[0] = (int)sys(SYS_fcntl, CONTROL_FD, F_DUPFD_CLOEXEC, 0);
    if (slots[0] < 0 || program_receive(CONTROL_FD) < 0)
        sys_exit(125);
    /* Commands may already be queued on the socket. Exit, so that none starts in a half-built jail. */
    if (!program_run())
        sys_exit(125);
    if (sys(SYS_getpid) != 1)
        sys_exit(0); /* the launcher */

    serve();
    if (last_words.size) {
        sys(SYS_kill, -1, SIGKILL);
        sys(SYS_write, last_words.fd, last_words.text, last_words.size);
    }
    sys_exit(0); /* when PID 1 exits, the kernel kills every other process in the namespace */
}
