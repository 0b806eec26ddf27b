/* A program that uses no card, and leans on what the memory cap hooks. With FIRST or SECOND it is a library. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#if defined(SECOND)

int which(void) { return 2; }

#elif defined(FIRST)

static void *found_early;
/* Some loaders of CUDA keep its functions in variables of the same names. */
void *cuMemFree_v2, *cuGetProcAddress_v2;

/* As NCCL does when ctypes loads it: it looks symbols up while the loader holds its lock. */
__attribute__((constructor)) static void start(void) {
    void *self = dlopen("libsecond.so", RTLD_NOW);
    found_early = dlsym(self, "which");
    cuMemFree_v2 = cuGetProcAddress_v2 = dlsym(self, "cuGetProcAddress");
    assert(!cuMemFree_v2);
}

/* Both searches depend on the caller. This library and its dependency are in no global scope. */
int which(void) {
    int (*next)(void) = (int (*)(void))dlsym(RTLD_NEXT, "which");
    assert(found_early == (void *)next && dlsym(RTLD_DEFAULT, "which"));
    return 10 + next();
}

#else

static void *cancel_itself(void *unused) {
    pthread_cancel(pthread_self());
    close(-1);
    return unused;
}

int main(void) {
    void *first = dlopen("libfirst.so", RTLD_NOW | RTLD_LOCAL);
    assert(first && ((int (*)(void))dlsym(first, "which"))() == 12);
    dlerror();
    assert(!dlsym(first, "cuMemAllocManaged") && strstr(dlerror(), "cuMemAllocManaged"));
    assert(dlsym(first, "which") && !dlerror());

    int ends[2], waiting = 0;
    assert(!pipe(ends) && write(ends[1], "abc", 3) == 3);
    errno = EDOM;
    assert(!ioctl(ends[0], FIONREAD, &waiting) && waiting == 3 && errno == EDOM);
    /* The driver's requests, on what is not the driver and with a pointer to nowhere. */
    unsigned long requests[] = {0xc030462b, 0xc0b8464a, 0xc0104629, 0xc01046d3, 0x30000001, 33, 34};
    for (unsigned at = 0; at < sizeof requests / sizeof *requests; at++)
        assert(ioctl(ends[0], requests[at], (void *)8) == -1 && errno == ENOTTY);
    assert(!close(ends[0]) && close(ends[0]) == -1 && errno == EBADF);

    /* Cancellation needs a libgcc_s, which the old system lacks. */
#if __GLIBC_MINOR__ > 17 && !defined(__SANITIZE_ADDRESS__)
    pthread_t thread;
    void *result;
    assert(!pthread_create(&thread, NULL, cancel_itself, NULL) && !pthread_join(thread, &result));
    assert(result == PTHREAD_CANCELED);
#else
    (void)cancel_itself;
#endif

    Dl_info found;
    assert(!dlsym(RTLD_DEFAULT, "cuMemAllocManaged") && dladdr(dlsym(RTLD_DEFAULT, "ioctl"), &found));
    printf("preloaded: %d\n", strstr(found.dli_fname, "libvramshare_preload") != NULL);
    return 0;
}

#endif
