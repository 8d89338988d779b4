"""What the run-time library takes from standard C, which is the same on every system."""

from headrace.backends.cpu.system.raw import External

malloc = External("ptr @malloc(i64)")
calloc = External("ptr @calloc(i64, i64)")
realloc = External("ptr @realloc(ptr, i64)")
free = External("void @free(ptr)")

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

ENOENT, EINTR, ENOMEM, EACCES, ENOTDIR = 2, 4, 12, 13, 20
SEEK_SET, SEEK_END = 0, 2
