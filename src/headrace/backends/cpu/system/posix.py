"""All that the run-time library takes from the operating system."""

from headrace.backends.cpu.system.raw import External

aligned_alloc = External("ptr @aligned_alloc(i64, i64)")
calloc = External("ptr @calloc(i64, i64)")
realloc = External("ptr @realloc(ptr, i64)")
free = External("void @free(ptr)")
madvise = External("i32 @madvise(ptr, i64, i32)")

memcmp = External("i32 @memcmp(ptr, ptr, i64)")
memcpy = External("ptr @memcpy(ptr, ptr, i64)")
memset = External("ptr @memset(ptr, i32, i64)")
atoll = External("i64 @atoll(ptr)")
snprintf = External("i32 @snprintf(ptr, i64, ptr, ...)")
strchr = External("ptr @strchr(ptr, i32)")
strrchr = External("ptr @strrchr(ptr, i32)")
strstr = External("ptr @strstr(ptr, ptr)")
strcmp = External("i32 @strcmp(ptr, ptr)")
strerror = External("ptr @strerror(i32)")

fopen = External("ptr @fopen(ptr, ptr)")
fgets = External("ptr @fgets(ptr, i32, ptr)")
fclose = External("i32 @fclose(ptr)")
open_file = External("i32 @open(ptr, i32, ...)")
close_file = External("i32 @close(i32)")
lseek = External("i64 @lseek(i32, i64, i32)")
pread = External("i64 @pread(i32, ptr, i64, i64)")

clock_gettime = External("i32 @clock_gettime(i32, ptr)")
getentropy = External("i32 @getentropy(ptr, i64)")
getpid = External("i32 @getpid()")
sched_yield = External("i32 @sched_yield()")
usleep = External("i32 @usleep(i32)")

pthread_create = External("i32 @pthread_create(ptr, ptr, ptr, ptr)")
pthread_join = External("i32 @pthread_join(i64, ptr)")
pthread_mutex_init = External("i32 @pthread_mutex_init(ptr, ptr)")
pthread_mutex_lock = External("i32 @pthread_mutex_lock(ptr)")
pthread_mutex_unlock = External("i32 @pthread_mutex_unlock(ptr)")
pthread_cond_init = External("i32 @pthread_cond_init(ptr, ptr)")
pthread_cond_wait = External("i32 @pthread_cond_wait(ptr, ptr)")
pthread_cond_broadcast = External("i32 @pthread_cond_broadcast(ptr)")

# The rest is Linux's, whatever system compiles.
errno_location = External("ptr @__errno_location()")
sched_cpucount = External("i32 @__sched_cpucount(i64, ptr)")
sched_getaffinity = External("i32 @sched_getaffinity(i32, i64, ptr)")

CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID = 1, 3
ENOENT, EINTR, ENOMEM, EACCES, ENOTDIR = 2, 4, 12, 13, 20
MADV_HUGEPAGE = 14
O_CLOEXEC, O_NONBLOCK = 0o2000000, 0o4000
SEEK_END = 2
