/* Init's part in seccomp. It answers each refused call with an error, and never lets one continue. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/seccomp.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "init.h"

#define MAX_REPORTS 1000 /* for one command, so that a flood costs the caller little */
#define MAX_UNREAD 65536 /* well below the size of a socket's buffer, so that the exit's record still fits */
#define CALL_OF_32_BITS -1 /* reported in place of its number, which means something else here */

static long shared_listener = -1;

long op_share_filter(const struct step *step)
{
    if (shared_listener >= 0)
        return 0;
    long listener = load_filter(step->value[0], step->size[0], SECCOMP_FILTER_FLAG_NEW_LISTENER);
    if (listener < 0)
        return listener;
    if ((shared_listener = watch_listener(listener)) < 0)
        sys_exit(125); /* a filter cannot be unloaded, and no one would answer this one */
    sys(SYS_close, listener);
    return 0;
}

static bool contains(const char *text, long size, const char *part)
{
    for (long start = 0; start <= size; start++) {
        long at = 0;
        while (part[at] && start + at < size && text[start + at] == part[at])
            at++;
        if (!part[at])
            return true;
    }
    return false;
}

static long read_cgroups(long pid, char *into, size_t size)
{
    long process = open_process(pid);
    long file = process < 0 ? process : sys(SYS_openat, process, "cgroup", O_RDONLY | O_CLOEXEC);
    long got = file < 0 ? file : sys(SYS_read, file, into, size);
    sys(SYS_close, file);
    sys(SYS_close, process);
    return got < 0 ? 0 : got;
}

static void report_refusal(struct command *command, int number)
{
    int unread = 0;
    sys(SYS_ioctl, command->socket, SIOCOUTQ, &unread);
    if (command->reports == MAX_REPORTS || unread > MAX_UNREAD || (unread && command->last_refused == number))
        return;
    command->reports++;
    command->last_refused = number;
    report(command->socket, (struct record){.kind = RECORD_REFUSED, .status = number}, NULL, 0);
}

/* The kernel writes /proc/PID/cgroup, and a process cannot leave its command's cgroup. */
static void tell_its_command(long pid, int number)
{
    static char cgroups[16384];
    long size = -1;

    for (struct command *command = commands; command < commands + MAX_COMMANDS; command++) {
        if (!command->pid || !command->wants_refusals || command->reports == MAX_REPORTS)
            continue;
        if (size < 0)
            size = read_cgroups(pid, cgroups, sizeof cgroups);
        if (contains(cgroups, size, command->cgroup_mark))
            report_refusal(command, number);
    }
}

void refuse_call(int listener)
{
    struct seccomp_notif call = {0};
    if (sys(SYS_ioctl, listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0)
        return;
    bool is_native = call.data.arch & __AUDIT_ARCH_64BIT;
    if (listener == shared_listener) /* before the answer, so that the report comes before the exit's */
        tell_its_command(call.pid, is_native ? call.data.nr : CALL_OF_32_BITS);
    struct seccomp_notif_resp answer = {.id = call.id, .error = is_native ? -EPERM : -ENOSYS};
    sys(SYS_ioctl, listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
}
