/* Preloaded, it gives a process the sysfs and the identity of the host in the folder STANDIN_HOST. */

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define MOVED(path) moved(path, (char[PATH_MAX]){0})

static const char *moved(const char *path, char *buffer) {
    const char *trees[] = {"/sys/class/infiniband", "/sys/bus/pci", "/proc/sys/kernel/random/boot_id"};
    for (int i = 0; path && i < 3; i++)
        if (!strncmp(path, trees[i], strlen(trees[i]))) {
            snprintf(buffer, PATH_MAX, "%s%s", getenv("STANDIN_HOST"), path);
            return buffer;
        }
    return path;
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return REAL(open64)(MOVED(path), flags, mode);
}

DIR *opendir(const char *path) { return REAL(opendir)(MOVED(path)); }

char *realpath(const char *path, char *into) {
    /* The oldest version of this symbol, which dlsym may pick, cannot allocate its result. */
    char buffer[PATH_MAX], *found = REAL(realpath)(MOVED(path), into ? into : buffer);
    return found == buffer ? strdup(buffer) : found;
}

ssize_t readlink(const char *path, char *into, size_t size) { return REAL(readlink)(MOVED(path), into, size); }

int statx(int folder, const char *path, int flags, unsigned mask, struct statx *into) {
    return REAL(statx)(folder, MOVED(path), flags, mask, into);
}

long sysconf(int name) {
    const char *page = getenv("STANDIN_PAGE");
    return name == _SC_PAGESIZE && page ? atol(page) : REAL(sysconf)(name);
}
