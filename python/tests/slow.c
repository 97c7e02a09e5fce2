/* Preloaded, this gives names that end in ".test" the loopback address after SLOW_LOOKUP_MS, and makes each sync take
 * SLOW_SYNC_MS longer. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static void pause_for(const char *variable) {
    const char *millis = getenv(variable);
    usleep(millis ? 1000 * atoi(millis) : 0);
}

int getaddrinfo(const char *host, const char *port, const struct addrinfo *hints, struct addrinfo **found) {
    const char *ending = host ? strrchr(host, '.') : NULL;
    if (ending && strcmp(ending, ".test") == 0) {
        pause_for("SLOW_LOOKUP_MS");
        host = "127.0.0.1";
    }
    return NEXT(getaddrinfo)(host, port, hints, found);
}

int fdatasync(int file) {
    pause_for("SLOW_SYNC_MS");
    return NEXT(fdatasync)(file);
}

int fsync(int file) {
    pause_for("SLOW_SYNC_MS");
    return NEXT(fsync)(file);
}
