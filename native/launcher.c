/* The steps of a launcher, and the event loop of one that lasts. init.h has a diagram. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "init.h"

static long idle_seconds; /* not 0 in a lasting launcher */
static long mounts = -1;  /* its /proc/self/mountinfo, which signals each change */

bool is_lasting(void)
{
    return idle_seconds != 0;
}

static void close_trees(void)
{
    for (int slot = FIRST_TREE_SLOT; slot < SLOT_COUNT; slot++)
        fill_slot(slot, -1);
}

static void report_start(long pid, int pidfd)
{
    struct record started = {.kind = RECORD_STARTED, .pid = (int32_t)pid, .parent = (int32_t)sys(SYS_getpid)};
    report(slots[0], started, &pidfd, 1);
}

long op_detach(const struct step *step)
{
    int pidfd = -1, ends[2] = {-1, -1};
    long pid = sys(SYS_socketpair, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);

    close_trees();
    if (pid == 0)
        pid = fork_into(step->value[0] | CLONE_PARENT, step->value[1], &pidfd);
    if (pid < 0)
        return pid;
    if (pid > 0) /* init's first record may reach the caller before this one */
        report_start(pid, pidfd);
    program_share(step->value[2], pid > 0);
    sys(SYS_close, ends[pid == 0]);
    return ends[pid > 0];
}

long op_same_file(const struct step *step)
{
    struct stat file = {0};
    long result = sys(SYS_newfstatat, AT_FDCWD, step->value[0], &file, 0);
    if (result < 0 && result != -ENOENT)
        return result;
    return (long)file.st_dev == step->value[1] && (long)file.st_ino == step->value[2] ? 0 : -ESTALE;
}

long op_last(const struct step *step)
{
    int pidfd = -1;

    if (step->value[0] <= 0)
        return -EINVAL;
    mounts = sys(SYS_openat, AT_FDCWD, "/proc/self/mountinfo", O_RDONLY | O_CLOEXEC);
    long pid = mounts < 0 ? mounts : fork_into(0, -1, &pidfd);
    if (pid < 0)
        return pid;
    if (pid > 0) { /* this process exits now, so the one that lasts is no child of the caller */
        report_start(pid, pidfd);
        return STOP;
    }
    idle_seconds = step->value[0];
    set_disposition(SIGCHLD, SIG_IGN); /* the kernel then reaps its children */
    return 0;
}

long op_launch(const struct step *step)
{
    (void)step;
    long pid = is_lasting() ? fork_into(0, -1, NULL) : -EINVAL;
    if (pid != 0)
        return pid < 0 ? pid : STOP;
    idle_seconds = 0;
    set_disposition(SIGCHLD, SIG_DFL);
    /* If this launcher was stopped, the caller may have given up. No one would remove the plan's cgroups. */
    struct pollfd hung_up = {slots[0], 0, 0};
    struct timespec at_once = {0};
    if (sys(SYS_ppoll, &hung_up, 1, &at_once) > 0)
        sys_exit(125);
    if (sys(SYS_close, mounts) < 0 || sys(SYS_dup3, slots[0], CONTROL_FD, 0) < 0)
        sys_exit(125);
    return STOP;
}

/* A socket remembers who made it. A caller that has given up its ids since it started the launcher, or
 * a fork of the caller, must not get the launcher's rights. */
static bool is_from_caller(int socket)
{
    struct ucred first = {0}, now = {0};
    socklen_t size = sizeof first;
    return sys(SYS_getsockopt, CONTROL_FD, SOL_SOCKET, SO_PEERCRED, &first, &size) == 0 &&
           sys(SYS_getsockopt, socket, SOL_SOCKET, SO_PEERCRED, &now, &size) == 0 &&
           first.pid == now.pid && first.uid == now.uid && first.gid == now.gid;
}

void serve_launches(int caller)
{
    struct pollfd watched[] = {{CONTROL_FD, POLLIN, 0}, {caller, POLLIN, 0}, {(int)mounts, POLLPRI, 0}};

    for (;;) {
        struct timespec patience = {idle_seconds, 0};
        long ready = sys(SYS_ppoll, watched, 3, &patience);
        if (ready == -EINTR || (ready == 0 && has_children()))
            continue;
        if (ready <= 0 || watched[1].revents)
            break;
        if (watched[2].revents)
            close_trees();
        if (!watched[0].revents)
            continue;
        if (program_receive(CONTROL_FD) < 0 || !is_from_caller(slots[0]))
            break;
        program_run();
        if (!is_lasting())
            return;
    }
    /* Its jails run on. It waits for them, because not every container has a PID 1 that would reap them. */
    sys(SYS_close_range, CONTROL_FD, ~0U);
    sys(SYS_wait4, -1, NULL, __WALL);
    sys_exit(0);
}
