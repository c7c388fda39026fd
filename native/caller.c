/* Describes all that a new process would inherit from the calling thread. A lasting launcher is used
 * only while this stays as it was when the launcher started. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "sys.h"
#include "wire.h"

#include "extension.h"

struct numbers {
    uid_t uids[3];
    gid_t gids[3];
    struct __user_cap_data_struct capabilities[2];
    struct rlimit limits[RLIM_NLIMITS];
    long securebits, no_new_privs, seccomp, nice, scheduler, io_priority, personality;
    unsigned long root[2], cpus[16];
};

struct text {
    char *at;
    size_t left;
};

static void read_numbers(struct numbers *state)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct stat root = {0};

    getresuid(&state->uids[0], &state->uids[1], &state->uids[2]);
    getresgid(&state->gids[0], &state->gids[1], &state->gids[2]);
    sys(SYS_capget, &header, state->capabilities);
    for (int limit = 0; limit < RLIM_NLIMITS; limit++)
        sys(SYS_prlimit64, 0, limit, NULL, &state->limits[limit]);
    state->securebits = sys(SYS_prctl, PR_GET_SECUREBITS);
    state->no_new_privs = sys(SYS_prctl, PR_GET_NO_NEW_PRIVS);
    state->seccomp = sys(SYS_prctl, PR_GET_SECCOMP);
    state->nice = sys(SYS_getpriority, PRIO_PROCESS, 0);
    state->scheduler = sys(SYS_sched_getscheduler, 0);
    state->io_priority = sys(SYS_ioprio_get, 1, 0);
    state->personality = sys(SYS_personality, 0xffffffffU);
    sys(SYS_sched_getaffinity, 0, sizeof state->cpus, state->cpus);
    stat("/", &root);
    state->root[0] = root.st_dev;
    state->root[1] = root.st_ino;
}

/* Takes the result of a call that wrote to `text->at`. A kernel may lack the file that was asked for. */
static void advance(struct text *text, long size)
{
    size = size < 0 ? 0 : size;
    text->at += size;
    text->left -= (size_t)size;
}

static long read_file(long folder, const char *name, char *into, size_t size)
{
    long fd = sys(SYS_openat, folder, name, O_RDONLY | O_CLOEXEC);
    long got = fd < 0 ? fd : sys(SYS_read, fd, into, size);
    if (fd >= 0)
        sys(SYS_close, fd);
    return got;
}

static long count_filters(long thread)
{
    char status[8192] = {0};
    read_file(thread, "status", status, sizeof status - 1);
    const char *digit = strstr(status, "\nSeccomp_filters:\t");
    long count = 0;
    for (digit = digit ? strchr(digit, '\t') + 1 : ""; *digit >= '0' && *digit <= '9'; digit++)
        count = count * 10 + *digit - '0';
    return count;
}

long jailer_caller_state(char *into, size_t size)
{
    static const char *const NAMESPACES[] = {"ns/user", "ns/mnt", "ns/pid_for_children", "ns/cgroup",
                                             "ns/net",  "ns/ipc", "ns/time_for_children", "ns/uts"};
    static const char *const FILES[] = {"cgroup", "oom_score_adj", "attr/current"};
    struct numbers state;
    int is_subreaper = 0;

    if (sys(SYS_prctl, PR_GET_CHILD_SUBREAPER, &is_subreaper) < 0 || is_subreaper || sys(SYS_getpid) == 1)
        return -ECHILD;
    if (size < sizeof state)
        return -E2BIG;
    long thread = sys(SYS_openat, AT_FDCWD, "/proc/thread-self", O_PATH | O_CLOEXEC);
    if (thread < 0)
        return thread;

    memset(&state, 0, sizeof state);
    read_numbers(&state);
    state.seccomp += state.seccomp ? count_filters(thread) : 0;
    memcpy(into, &state, sizeof state);
    struct text text = {into + sizeof state, size - sizeof state};
    long groups = sys(SYS_getgroups, text.left / sizeof(gid_t), text.at);
    advance(&text, groups < 0 || text.left < sizeof(gid_t) ? (long)text.left : groups * (long)sizeof(gid_t));
    for (size_t i = 0; i < sizeof NAMESPACES / sizeof *NAMESPACES; i++)
        advance(&text, sys(SYS_readlinkat, thread, NAMESPACES[i], text.at, text.left));
    for (size_t i = 0; i < sizeof FILES / sizeof *FILES; i++)
        advance(&text, read_file(thread, FILES[i], text.at, text.left));
    sys(SYS_close, thread);
    return text.left ? text.at - into : -E2BIG;
}
