"""Every slot that has a fixed use. A slot is a numbered place for a descriptor; see native/wire.h.

Slot 0 is the socket that gets a program's records, and the descriptors that come with it follow from 1 on.
"""

NONE = -1

# While a jail is built.
USERNS = 1  # it comes with the plan if a fork server made it, or if it has the caller's subordinate ids
MOUNT_POINT, SPARE = 2, 3
ID_MAP = UNPINNED = 4  # the first use is over before the second begins
INIT_CGROUP, LOOPBACK, OTHER_HALF = 5, 6, 7
HOMES, STORAGE, PREPARED_ROOT = range(216, 218), 218, 219
SOURCES = range(8, 208)
FIRST_CGROUP, FIRST_NAMESPACE = 220, 230

# In a worker, above the descriptors that come with its program.
LISTENER, MOVED = 20, 21

# While files are written.
TOP_FOLDER, FILE = 1, 2

# These stay open as long as init lives.
LANDLOCK, CHANGES, FREEZER, RAW_SOCKET = 240, 241, 242, 243
JOIN_FILES = range(244, 248)  # of a jail for one use, whose workers all join the same cgroup
USERS, SCRATCH = 248, 249  # the commands' user namespace, and the folder with all that `disk` limits
# A workload that can write to its root could close or change the way to these.
PROC, TERMINALS, PRIVATE, WORKSPACE = 250, 251, 252, 253

# A lasting launcher keeps its prepared trees here, each in three slots.
TREES = range(256, 268, 3)
